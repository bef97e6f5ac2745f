import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rowax as rx
from rowax import Ragged, SparseRows, testing


@pytest.mark.parametrize(
    "generate", [testing.random_array, testing.random_ragged, testing.random_sparse_rows]
)
def test_generators_respect_seed_range_and_device(generate):
    device = jax.devices()[-1]
    value = generate((9, 4), seed=1, low=2, high=3, device=device)
    testing.assert_close(value, generate((9, 4), seed=1, low=2, high=3), rtol=0, atol=0)
    with pytest.raises(AssertionError):
        testing.assert_close(value, generate((9, 4), seed=2, low=2, high=3))
    array = getattr(value, "values", value)
    assert array.devices() == {device} and 2 <= array.min() < array.max() <= 3


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16"])
def test_dtypes(dtype):
    assert testing.random_array((), dtype).dtype == dtype
    assert len(np.unique(testing.random_array((50,), dtype).astype(float))) > 1


def test_ragged_shapes():
    nested = testing.random_ragged((30, 3, 5, 4), levels=2, min_length=1)
    assert set(nested.lengths.tolist()) == {1, 2, 3} and nested.values.values.shape == (512, 4)
    assert set(nested.values.lengths.tolist()) == {1, 2, 3, 4, 5}
    with pytest.raises(ValueError, match="shape must be B"):
        testing.random_ragged((3,))


def test_feeds_match_the_manifest():
    variable = rx.program.Variable
    words = variable("words", (-1,), "int32", lod_level=1)
    feeds = (words, variable("label", (-1, 1), "int32"), variable("rate", (), "float32"))
    fields = dict.fromkeys(rx.program.Manifest.__dataclass_fields__, ())
    fields |= {"feeds": feeds, "predict_feeds": (words,), "bounds": {"words": 5}}
    manifest = rx.program.Manifest(**fields)
    batch = testing.random_feeds(manifest, 20)
    assert len(batch["words"]) == 20 and set(batch["words"].values.tolist()) == set(range(5))
    assert batch["label"].shape == (20, 1) and batch["rate"].shape == ()
    assert list(testing.random_feeds(manifest, predict=True)) == ["words"]


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (Ragged([1.0, 2.0, np.nan], [0, 2]), Ragged([1.0, 2.0], [0, 2])),
        (Ragged(Ragged.from_lists([[1], [2, 3]]), [0, 1]), Ragged(Ragged([1], [0, 1]), [0, 1])),
        (SparseRows([7, 7, 2], [1, 2, 0], 2**31 - 1), SparseRows([7], [3], 2**31 - 1)),
        ({"a": np.float32([0, 3])}, {"a": SparseRows([1], [3], 2)}),
        (jnp.array([1.01, jnp.nan], jnp.bfloat16), [1.0, np.nan]),
    ],
)
def test_assert_close_accepts_equivalent_values(actual, expected):
    testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (Ragged([1, 2], [0, 1, 2]), Ragged([1, 2], [0, 2, 2]), "lengths differ"),
        (Ragged([1, 2], [0, 2]), Ragged([1, 3], [0, 2]), "at the root"),
        (Ragged([1, 2], [0, 2]), np.array([1, 2]), "Ragged with an array"),
        (SparseRows([1], [3], 4), SparseRows([2], [3], 4), "at the root"),
        (SparseRows([1], [3], 4), SparseRows([1], [3], 5), "shape"),
        ({"a": jnp.ones(2)}, {"a": jnp.full(2, 1.0001)}, r"at \['a'\]"),
        ({"a": 1}, {"b": 1}, "structure"),
        (np.ones(2), np.ones((2, 1)), "shape"),
        (np.int64(2**60), np.int64(2**60 + 1), "at the root"),
    ],
)
def test_assert_close_rejects_different_values(actual, expected, cause):
    with pytest.raises(AssertionError, match=cause):
        testing.assert_close(actual, expected)


def test_check_grads_finds_a_wrong_rule_and_a_dense_gradient():
    table, ids = testing.random_array((9, 4)), np.array([1, 1, 7])
    testing.check_grads(lambda t, s: jnp.sin(t[ids] * s).sum(), table, 2.0, argnums=(0, 1))
    halved = jax.custom_vjp(lambda x: x)
    halved.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))
    with pytest.raises(AssertionError, match="cotangent"):
        testing.check_grads(lambda t: halved(t[ids]).sum(), table)
    with pytest.raises((ValueError, TypeError), match="dense"):
        testing.check_grads(lambda t: t.sum(), table, sparse=True)


@pytest.mark.parametrize(("backend", "error"), [("gpu", 3e-4), ("tpu", 2e-3)])
def test_float32_tolerance_matches_the_backends_matmul_precision(monkeypatch, backend, error):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    with jax.default_matmul_precision("default"):
        testing.assert_close(np.float32(1 + error), np.float32(1))
        for pair in (np.float32([1 + 30 * error, 1]), np.float64([1 + error, 1])):
            with pytest.raises(AssertionError):
                testing.assert_close(*pair)
    with jax.default_matmul_precision("highest"), pytest.raises(AssertionError):
        testing.assert_close(np.float32(1 + error), np.float32(1))


def test_check_grads_multiplies_at_full_precision():
    def compute_loss(x):
        """Emulate a TPU's rounding, since a CPU ignores the precision."""
        exact = jax.config.jax_default_matmul_precision == "highest"
        factor = x if exact else x.astype(jnp.bfloat16).astype(x.dtype)
        return jnp.sin(factor @ factor)

    with jax.default_matmul_precision("default"):
        testing.check_grads(compute_loss, np.float32([4.1, 4.6]))
