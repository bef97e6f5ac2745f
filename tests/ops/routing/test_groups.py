import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx


def test_rows_match_paddle(golden, kernel_set):
    case = golden("split_merge_rows")
    groups = rx.split(case["mask"], case["x"], num_groups=2)
    assert groups.to_lists() == [case["out_false"].tolist(), case["out_true"].tolist()]
    assert_array_equal(rx.merge(case["mask"], groups), case["merged"])


def test_sequences_match_paddle(golden, kernel_set):
    case = golden("split_merge_sequences")
    groups = rx.split(case["mask"], rx.Ragged(case["x"], case["offsets"]), num_groups=2)
    sides = [rx.Ragged(case[f"out_{x}"], case[f"{x}_offsets"]) for x in ("false", "true")]
    assert groups.to_lists() == [side.to_lists() for side in sides]
    merged = rx.merge(case["mask"], groups)
    assert_array_equal(merged.values, case["merged"])
    assert_array_equal(merged.offsets, case["offsets"])


def test_a_mean_over_one_group_matches_paddle(golden):
    case = golden("ifelse_batch_mean")

    def center_group(x):
        groups = rx.split(case["mask"], x, num_groups=2)
        rows, true = groups.values, groups.segment_ids[:, None] == 1
        centred = rows - rows.mean(axis=0, where=true)
        return rx.merge(case["mask"], groups.with_values(jnp.where(true, centred, 3 * rows)))

    out, pullback = jax.vjp(center_group, case["x"])
    assert_allclose(out, case["out"], atol=1e-6)
    assert_allclose(pullback(case["cotangent"])[0], case["grad_x"], atol=1e-6)


@pytest.mark.parametrize(
    "lists", [[[1, 2], [], [3], [], [4, 5, 6]], [[[1], [2, 3]], [], [[]], [[4]], [[5, 6], []]]]
)
def test_empty_and_nested_sequences_round_trip(lists):
    index = jnp.array([2, 0, 2, 2, 0])
    groups = jax.jit(lambda x: rx.split(index, x, num_groups=4))(rx.Ragged.from_lists(lists))
    assert groups.to_lists() == [[lists[1], lists[4]], [], [lists[0], lists[2], lists[3]], []]
    assert rx.merge(index, groups).to_lists() == lists


def test_pytrees_of_any_dtype():
    keys = jax.random.split(jax.random.key(0), 3)
    x = {"id": np.arange(3), "more": (jnp.arange(3) > 0, jnp.arange(3, dtype=jnp.bfloat16), keys)}
    groups = rx.split([True, False, True], x, num_groups=2)
    assert groups["id"].to_lists() == [[1], [0, 2]]
    same = jax.tree.map(lambda a, b: (a == b).all(), rx.merge([1, 0, 1], groups), x)
    assert jax.tree.all(same)


@pytest.mark.parametrize("grad", [jax.grad, rx.grad])
def test_each_is_the_gradient_of_the_other(grad, kernel_set):
    index, x = jnp.array([1, 0, 2, 0]), jnp.array([1.0, 2.0, 3.0, 4.0])
    groups = rx.split(index, x, num_groups=3)
    split_gradient = grad(lambda y: rx.split(index, y, num_groups=3).values @ x)(x)
    assert_array_equal(split_gradient, rx.merge(index, groups.with_values(x)))
    merge_gradient = grad(lambda y: rx.merge(index, groups.with_values(y)) @ x)(x)
    assert_array_equal(merge_gradient, groups.values)


def test_vmap_and_empty_batches():
    index, x = jnp.array([[1, 0, 1], [0, 0, 0]]), jnp.arange(6.0).reshape(2, 3)
    groups = jax.vmap(lambda i, x: rx.split(i, x, num_groups=2))(index, x)
    assert groups.values.tolist() == [[1, 0, 2], [3, 4, 5]]
    assert_array_equal(jax.vmap(rx.merge)(index, groups), x)
    for empty in (jnp.zeros((0, 4)), rx.Ragged.from_lists([])):
        groups = rx.split([], empty, num_groups=2)
        assert groups.to_lists() == [[], []]
        assert len(rx.merge([], groups)) == 0


def test_a_group_with_no_rows():
    x = jnp.array([1.0, 2.0, 3.0])
    groups = rx.split(x > 0, x, num_groups=2)
    assert groups.lengths.tolist() == [0, 3]
    assert_array_equal(rx.merge(x > 0, groups), x)


def test_an_invalid_index_on_a_device_joins_no_group_and_gives_nan(kernel_set):
    index = jnp.array([1, 2, 0, -1])
    groups = rx.split(index, jnp.array([1.0, 2.0, 3.0, 4.0]), num_groups=2)
    assert (groups.values.tolist(), groups.offsets.tolist()) == ([3, 1, 0, 0], [0, 1, 2])
    assert_array_equal(rx.merge(index, groups), [1, np.nan, 3, np.nan])
    sequences = rx.Ragged.from_lists([[1.0], [2.0, 2.0], [3.0], [4.0]])
    merged = rx.merge(index, rx.split(index, sequences, num_groups=2))
    assert_array_equal(merged.to_lists(), [[1], [np.nan], [3], [np.nan]])


def test_groups_of_the_wrong_length_raise_or_give_nan():
    groups = rx.Ragged.from_lists([[1.0, 2.0], [3.0], [4.0]])
    with pytest.raises(ValueError, match=r"group 0 1 times.* has 2 rows"):
        rx.merge([0, 1, 1, 2], groups)
    assert_array_equal(rx.merge(jnp.array([0, 1, 1, 2]), groups), [np.nan] * 3 + [4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.split([0, 2], jnp.ones(2), num_groups=2), "index 2 at position 1"),
        (lambda: rx.split([0, 1], {"a": jnp.ones(3)}, num_groups=2), r"length 2.*\['a'\] has 3"),
        (lambda: rx.split([0.5], jnp.ones(1), num_groups=2), "must be integers"),
        (lambda: rx.split([0], jnp.ones(1), num_groups=0), "at least 1"),
        (lambda: rx.merge([0], [jnp.ones(1)]), r"groups\[0\] must be a Ragged"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
