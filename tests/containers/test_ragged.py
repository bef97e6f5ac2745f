import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest

import rowax as rx
from rowax import Ragged
from rowax._src.containers import round_up_capacity

LISTS = {
    "flat": [[], [4, 5], [], [6], []],
    "floats": [[0.5], [1.5, 2.0]],
    "rows": [[[1, 2], [3, 4]], [], [[5, 6]]],
    "nested": [[[1, 2], []], [], [[3], [4, 5, 6]]],
    "three levels": [[[[1], [2, 3]], []], [[[4]]]],
    "only empty": [[], []],
    "only empty inside": [[[], []], [[]]],
    "none": [],
}


def test_round_up_capacity_returns_powers_of_two():
    assert [round_up_capacity(n) for n in (0, 1, 2, 3, 1024, 1025)] == [1, 1, 2, 4, 1024, 2048]


@pytest.mark.parametrize("name", LISTS)
@pytest.mark.parametrize("capacity", [None, 7])
def test_lists_round_trip(name, capacity):
    lists = LISTS[name]
    column = pa.array(lists, None if lists else pa.list_(pa.int32()))
    for ragged in Ragged.from_lists(lists, capacity), Ragged.from_arrow(column, capacity):
        assert capacity in (None, ragged.capacity) and len(ragged) == len(lists)
        for copy in ragged, jax.jit(lambda x: x)(ragged), pickle.loads(pickle.dumps(ragged)):
            assert copy.to_lists() == lists and f"{len(lists)} sequences" in repr(copy)


def test_from_lists_takes_arrays_and_iterators():
    assert Ragged.from_lists(iter([range(2), (5,)])).to_lists() == [[0, 1], [5]]
    for xp in np, jnp:
        ragged = Ragged.from_lists(
            [xp.ones((2, 3), jnp.bfloat16), [], xp.ones((1, 3), jnp.bfloat16)]
        )
        assert ragged.values.shape == (4, 3) and ragged.values.dtype == jnp.bfloat16
    assert Ragged.from_lists([np.zeros((0, 3), np.float32)]).values.shape == (1, 3)


def test_from_arrow_takes_slices_chunks_and_fixed_size_rows():
    lists = LISTS["flat"]
    for list_type in pa.list_, pa.large_list, pa.list_view:
        column = pa.array(lists, list_type(pa.int64()))
        ragged = Ragged.from_arrow(pa.chunked_array([column[3:], column[1:2]]))
        assert ragged.to_lists() == [[6], [], [4, 5]] and ragged.values.dtype == np.int32
    rows = Ragged.from_arrow(pa.array(LISTS["rows"], pa.list_(pa.list_(pa.float32(), 2))))
    assert rows.values.shape == (4, 2) and rows.to_lists() == LISTS["rows"]


@pytest.mark.parametrize("run", [lambda f: f, jax.jit])
def test_lengths_mask_and_segment_ids(kernel_set, run):
    def get_properties(lengths):
        ragged = Ragged.from_lengths(jnp.arange(3), lengths, capacity=5)
        return ragged.lengths, ragged.mask, ragged.segment_ids

    lengths, mask, segments = run(get_properties)(jnp.array([0, 2, 0, 1]))
    assert lengths.tolist() == [0, 2, 0, 1] and segments.tolist() == [1, 1, 3, 4, 4]
    assert mask.tolist() == [True, True, True, False, False]


def test_batches_stack_under_vmap_and_scan():
    stack = jax.vmap(Ragged.from_lengths)(jnp.ones((2, 4)), jnp.array([[1, 2], [0, 1]]))
    assert stack.lengths.tolist() == [[1, 2], [0, 1]] and "offsets=" in repr(stack)
    assert stack.mask.tolist() == [[True] * 3 + [False], [True] + [False] * 3]
    _, used = jax.lax.scan(lambda _, x: (None, x.mask.sum()), None, stack)
    assert used.tolist() == [3, 1]


def test_map_excludes_padding_rows_from_values_and_gradients():
    ragged = Ragged(jnp.array([1.0, 4.0, jnp.nan, 0.0]), [0, 2])
    assert ragged.map(jnp.sqrt).values.tolist() == [1, 2, 0, 0]

    def compute_total(weight, values):
        return ragged.with_values(values).map(lambda x: weight * jnp.sqrt(x)).values.sum()

    weight_grad, values_grad = jax.grad(compute_total, (0, 1))(2.0, ragged.values)
    assert weight_grad == 3 and values_grad.tolist() == [1, 0.5, 0, 0]
    with pytest.raises(ValueError, match="must keep the 4 rows"):
        ragged.map(jnp.sum)


def test_inner_sequences_past_the_outer_offsets_are_padding():
    nested = Ragged(Ragged.from_lists([[1.0], [2.0, 3.0]]), [0, 1])
    for run in (lambda f: f), jax.jit:
        mapped = run(lambda x: x.map(jnp.negative))(nested)
        assert mapped.to_lists() == [[[-1]]] and mapped.values.values.tolist() == [-1, 0, 0, 0]


def test_repr_stays_short():
    assert repr(Ragged.from_lists([[1, 2], [], [3]])) == (
        "Ragged(3 sequences of int32, 3 of 4 rows used:\n  [1, 2]\n  []\n  [3]\n)"
    )
    for shape, levels in [((999, 999), 1), ((99, 99, 64), 1), ((40, 40, 40), 2)]:
        text = repr(rx.testing.random_ragged(shape, levels=levels, min_length=30))
        assert max(map(len, text.splitlines())) <= 100 and text.count("\n") < 10
    assert "Ragged(values=" in repr(jax.eval_shape(lambda: Ragged.from_lists([[1]])))


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (lambda: Ragged([1, 2], [1, 2]), ValueError, "start at 0"),
        (lambda: Ragged([1, 2], [0, 2, 1]), ValueError, "sequence 1 has a negative length"),
        (lambda: Ragged([1, 2], jnp.array([0, 3])), ValueError, "capacity is 2"),
        (lambda: Ragged([1, 2], []), ValueError, r"shape \[B \+ 1\]"),
        (lambda: Ragged([1, 2], [0, 1.5]), TypeError, "must be integers"),
        (lambda: Ragged([[1, 2], [3]], [0, 2]), TypeError, "use Ragged.from_lists"),
        (lambda: Ragged.from_lists([[1, 2, 3]], 2), ValueError, "capacity is 2"),
        (lambda: Ragged.from_lists([[[1], [2, 3]]], 1), ValueError, "capacity is 1"),
        (lambda: Ragged.from_lists([[2**32 + 1]]), ValueError, "4294967297"),
        (lambda: Ragged.from_lists([[1, 2**63]]), ValueError, "9223372036854775808"),
        (lambda: Ragged.from_lists([[2**70]]), ValueError, "int32 cannot hold"),
        (lambda: Ragged.from_lists([1, 2]), TypeError, "list of sequences"),
        (lambda: Ragged.from_lists([["a"]]), TypeError, "numeric"),
        (lambda: Ragged.from_lengths([1, 2], [3], 8), ValueError, "capacity is 2"),
        (lambda: Ragged.from_lengths([1, 2], [2, -1]), ValueError, "negative length"),
        (lambda: Ragged.from_lengths([1, 2], [[2]]), ValueError, r"shape \[B\]"),
        (lambda: Ragged.from_arrow(pa.array([1])), TypeError, "column of lists"),
        (lambda: Ragged.from_arrow(pa.array([[1], None])), ValueError, "1 nulls"),
        (lambda: Ragged.from_arrow(pa.array([[1, None]])), ValueError, "1 nulls"),
        (lambda: Ragged.from_arrow(pa.array([[2**40]])), ValueError, "int32 cannot hold"),
    ],
)
def test_invalid_input_raises(build, error, cause):
    with pytest.raises(error, match=cause):
        build()


def test_positions_count_within_each_sequence():
    ragged = rx.Ragged.from_lengths(np.zeros(8), [0, 3, 0, 0, 1, 2])
    assert jax.jit(lambda x: x.positions)(ragged).tolist() == [0, 1, 2, 0, 0, 1, 0, 0]
    assert rx.Ragged.from_lists([]).positions.tolist() == [0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: rx.Ragged(np.array([2**32 + 1]), [0, 1]),
        lambda: rx.Ragged([2**63, -1], [0, 2]),
        lambda: rx.Ragged([2**64], [0, 1]),
        lambda: rx.Ragged.from_lists([[[2**63, -1]]]),
        lambda: rx.Ragged.from_lists([jnp.array([1]), np.array([2**32 + 1])]),
        lambda: rx.Ragged.from_lists([np.array([1]), np.array([2**32 + 1], np.uint64)]),
    ],
)
def test_ids_outside_int32_raise_in_every_constructor(make):
    with pytest.raises(ValueError, match="int32 cannot hold"):
        make()
