import jax
import numpy as np
import pyarrow as pa
import pytest

import rowax as rx
from rowax.data import Batcher

LENGTHS = {
    "short": lambda rng: rng.integers(4, size=203),
    "long": lambda rng: rng.integers(300, size=203),
    "skewed": lambda rng: 2 ** rng.integers(14, size=203) // 2,
    "one giant": lambda rng: [10**5, *[2] * 202],
    "empty": lambda rng: [0] * 203,
}


def make_sequences(distribution):
    rng = np.random.default_rng(0)
    return [rng.integers(1, 99, length).tolist() for length in LENGTHS[distribution](rng)]


def get_shapes(batches):
    return {tuple(leaf.shape for leaf in jax.tree.leaves(batch)) for batch in batches}


@pytest.mark.parametrize("distribution", LENGTHS)
@pytest.mark.parametrize("batch_size", [1, 8, 1000])
def test_each_example_occurs_once_in_at_most_four_shapes(distribution, batch_size):
    lists = make_sequences(distribution)
    batcher = Batcher(lists, np.arange(len(lists)), batch_size=batch_size)
    for epoch in range(3):
        batches = list(batcher.epoch(epoch))
        assert len(batches) == len(batcher) and len(get_shapes(batches)) <= 4
        assert sorted(np.concatenate([rows for _, rows in batches])) == list(range(len(lists)))
        for ids, rows in batches:
            assert ids.to_lists() == [lists[row] for row in rows]
            assert ids.capacity.bit_count() == 1 and not ids.values[ids.offsets[-1] :].any()
            assert (
                isinstance(ids.values, np.ndarray) and ids.offsets.dtype == rows.dtype == np.int32
            )


def test_shapes_persist_across_epochs_and_follow_the_data():
    batcher = Batcher(make_sequences("one giant"), batch_size=8)
    capacities = sorted(batch.capacity for batch in batcher)
    assert capacities[:-2] == [16] * 24
    assert len(get_shapes(batch for epoch in range(20) for batch in batcher.epoch(epoch))) <= 3


def test_the_order_depends_on_seed_and_epoch_alone():
    def get_order(seed, epoch, start=0):
        batcher = Batcher(range(50), make_sequences("skewed")[:50], batch_size=8, seed=seed)
        return [(rows.tolist(), ids.capacity) for rows, ids in batcher.epoch(epoch, start=start)]

    assert get_order(1, 2)[3:] == get_order(1, 2, start=3) and get_order(1, 2, start=7) == []
    assert len({str(get_order(*key)) for key in [(0, 0), (0, 1), (1, 0), (1, 1)]}) == 4


def test_each_column_type():
    lists = make_sequences("short")
    nested = [[row, [7]] * (len(row) % 3) for row in lists]
    features = rx.testing.random_ragged((len(lists), 60, 4), min_length=50)
    arrow = pa.chunked_array([lists[:9], lists[9:]])
    batches = list(Batcher(pa.array(range(len(lists))), arrow, nested, features, batch_size=50))
    assert len(get_shapes(batches)) <= 4
    for rows, *columns in batches:
        for column, expected in zip(columns, (lists, nested, features.to_lists()), strict=True):
            assert column.to_lists() == [expected[row] for row in rows]


def test_no_examples_give_no_batches():
    assert list(Batcher(rx.Ragged.from_lists([]), [], batch_size=4)) == []


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"lengths are \[2, 1\]"):
        Batcher([[1], [2]], [0], batch_size=1)
    with pytest.raises(ValueError, match="batch_size >= 1"):
        Batcher([[1]], batch_size=0)
    for wide in ([2**32], [2**63, -1], [2**64], pa.array([[2**32]]), {"a": np.array([[2**32]])}):
        with pytest.raises(ValueError, match="int32 cannot hold"):
            Batcher(wide, batch_size=1)
    with pytest.raises(ValueError, match="would drop all 1 examples"):
        Batcher([1], batch_size=2, drop_remainder=True)
    with pytest.raises(ValueError, match="1 nulls"):
        Batcher(pa.array([1, None]), batch_size=1)
    with pytest.raises(ValueError, match="no batch 2"):
        next(Batcher([[1]], batch_size=1).epoch(0, start=2))


def test_a_dict_gives_dicts_with_a_capacity_per_column():
    short, long, skewed = map(make_sequences, ("short", "long", "skewed"))
    columns = {"row": range(203), "ids": {"short": short, "long": long, "skewed": skewed}}
    batcher = Batcher(columns, batch_size=8)
    for epoch in range(3):
        batches = list(batcher.epoch(epoch))
        assert len(get_shapes(batches)) <= 4
        for batch in batches:
            assert list(batch["ids"]) == ["short", "long", "skewed"]
            assert batch["ids"]["short"].capacity <= 32
            for name, ids in batch["ids"].items():
                assert ids.to_lists() == [columns["ids"][name][row] for row in batch["row"]]
    (batch,) = Batcher(pa.table({"a": [[1, 2]], "b": [3]}), batch_size=1)
    assert (batch["a"].to_lists(), batch["b"].tolist()) == ([[1, 2]], [3])


def test_drop_remainder_drops_only_the_short_batch():
    complete, dropped = (Batcher(range(11), batch_size=4, drop_remainder=x) for x in (False, True))
    assert len(dropped) == 2
    assert np.array_equal(list(dropped.epoch(1)), list(complete.epoch(1))[:2])


def test_batches_are_those_on_which_stored_runs_were_trained():
    batcher = Batcher(make_sequences("skewed"), range(203), batch_size=32, seed=3)
    actual = [[(ids.capacity, rows[0]) for ids, rows in batcher.epoch(n)] for n in (0, 4)]
    assert actual == [
        [
            (16384, 143),
            (65536, 60),
            (32768, 20),
            (32768, 30),
            (32768, 142),
            (32768, 169),
            (65536, 26),
        ],
        [
            (16384, 70),
            (32768, 38),
            (32768, 167),
            (65536, 194),
            (32768, 3),
            (32768, 54),
            (65536, 201),
        ],
    ]
