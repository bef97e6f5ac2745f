import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import rowax as rx
from rowax.testing import assert_close

RNG = np.random.default_rng(0)
# More sequences than one tile has slots, with ties and empty ones. The last four rows are padding.
LENGTHS = np.int32([3, 0, 7, 1, 3, 0, 2, 5, 1, 4, 2])


def sample_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def pack_values(values, lengths=LENGTHS):
    return rx.Ragged.from_lengths(values, lengths)


def run_reference(fn, init, x, *, reverse=False):
    """Compute the reference: one scan per sequence, which skips other sequences' rows."""

    def scan_sequence(carry, start, end):
        def run_step(carry, row):
            position, value = row
            skip = lambda c, v: (c, jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, c, v)[1]))  # noqa: E731
            return lax.cond((start <= position) & (position < end), fn, skip, carry, value)

        return lax.scan(run_step, carry, (jnp.arange(x.capacity), x.values), reverse=reverse)

    carry, outputs = lax.map(
        lambda bounds: scan_sequence(*bounds), (init, x.offsets[:-1], x.offsets[1:])
    )
    return carry, x.with_values(outputs.sum(0))


clip_gradient = jax.custom_vjp(lambda x: x)
clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / (1 + jnp.abs(g).sum()) + 0.1,))


def apply_cell(w, carry, row):
    h = clip_gradient(jnp.tanh(row @ w["x"] + carry["h"] @ w["h"] + w["b"]))
    return {"h": h, "count": carry["count"] + 1, "last": row[0]}, h * carry["last"]


WEIGHTS = {"x": sample_normal(3, 4), "h": sample_normal(4, 4) / 2, "b": sample_normal(4)}
H, VALUES = sample_normal(11, 4), sample_normal(32, 3)


def make_gradient(scan, reverse=False):
    def compute_loss(w, h, values, lengths):
        init = {"h": h, "count": jnp.zeros(h.shape[0], int), "last": jnp.ones(h.shape[0])}
        carry, y = scan(
            functools.partial(apply_cell, w), init, pack_values(values, lengths), reverse=reverse
        )
        return jnp.sin(y.values).sum() + jnp.square(carry["h"]).sum(), (carry, y.values)

    return jax.jit(jax.grad(compute_loss, (0, 1, 2), has_aux=True))


@pytest.mark.default_flags
@pytest.mark.parametrize(("reverse", "kernels"), [(False, "auto"), (True, "xla")])
def test_equals_a_scan_of_each_sequence_and_never_reads_padding_rows(reverse, kernels):
    run_actual, run_expected = (
        make_gradient(rx.sequence_scan, reverse),
        make_gradient(run_reference, reverse),
    )
    for lengths in (LENGTHS, 0 * LENGTHS, 0 * LENGTHS + 2, 32 * np.eye(11, dtype=np.int32)[4]):
        values = np.where(np.arange(32)[:, None] < lengths.sum(), VALUES, np.nan)
        with rx.implementation(kernels):
            actual = run_actual(WEIGHTS, H, values, lengths)
        assert_close(actual, run_expected(WEIGHTS, H, VALUES, lengths), rtol=1e-4, atol=1e-4)
    assert run_actual._cache_size() == 1


def test_export_for_any_platform_and_batch():
    shapes = jax.export.symbolic_args_specs((H, VALUES, LENGTHS), ("b, 4", "n, 3", "b"))
    run_step = make_gradient(rx.sequence_scan)
    exported = jax.export.export(run_step, platforms=("cpu", "cuda", "tpu"))(WEIGHTS, *shapes)
    arguments = WEIGHTS, H, VALUES, LENGTHS
    assert_close(
        exported.call(*arguments), make_gradient(run_reference)(*arguments), rtol=1e-4, atol=1e-4
    )


def test_a_table_that_the_cell_looks_up_stays_sparse():
    ids = np.r_[RNG.integers(0, 90, 28), [99] * 4].astype(np.int32)

    def compute_loss(table, scan):
        run_step = lambda h, word: (jnp.tanh(h * table[word] + 1), h.sum())  # noqa: E731
        return scan(run_step, H, pack_values(ids))[1].values.sum()

    table = sample_normal(100, 4)
    rows = jax.jit(rx.grad(compute_loss), static_argnums=1)(table, rx.sequence_scan)
    assert set(rows.ids.tolist()) - {100} == set(ids[:28])
    assert_close(
        rows.to_dense(), jax.jit(jax.grad(compute_loss), static_argnums=1)(table, run_reference)
    )


def test_under_vmap_and_checkpoint_in_bfloat16():
    def compute_total(scan, a, values):
        run_step = lambda c, row: (a * c + row, c)  # noqa: E731
        carry, y = scan(run_step, jnp.zeros(11, values.dtype), pack_values(values))
        return carry.sum() + y.values.sum()

    def run_case(scan):
        mapped = jax.vmap(jax.checkpoint(functools.partial(compute_total, scan)))
        values = jnp.asarray(RNG.permuted(np.ones((2, 32))), jnp.bfloat16)
        return jax.jit(jax.grad(lambda *a: mapped(*a).sum(), (0, 1)))(jnp.bfloat16([1, -1]), values)

    assert_close(run_case(rx.sequence_scan), run_case(run_reference))


def test_a_loop_in_the_cell_runs_only_on_valid_rows():
    def run_step(compute_total, n):
        return lax.while_loop(
            lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 1), (n, compute_total)
        )[1], None

    carry, none = rx.sequence_scan(
        run_step, jnp.zeros(3, int), pack_values(np.int32([2, 3, 4, -1]), [1, 0, 2])
    )
    assert (carry.tolist(), none) == ([2, 0, 7], None)


def test_pytrees_weak_carries_and_empty_batches():
    x = pack_values(np.float32([1, 2, 3]), [1, 2])
    run_step = lambda c, row: (c + row[0] * row[1], {"before": c})  # noqa: E731
    carry, y = rx.sequence_scan(run_step, jnp.full(2, 1), (x, x))
    assert (carry.tolist(), y["before"].to_lists()) == ([2, 14], [[1], [1, 5]])
    for lengths in ([], [0, 0]):
        empty = pack_values(np.float32([]), np.int32(lengths))
        carry, y = rx.sequence_scan(run_step, jnp.ones(len(lengths)), (empty, empty))
        assert (carry.tolist(), y["before"].to_lists()) == ([1] * len(lengths), [[]] * len(lengths))


def test_traced_lengths_that_overflow_or_disagree_give_nan():
    @jax.jit
    def run_case(first, second):
        x = [pack_values(jnp.ones(4), lengths) for lengths in (first, second)]
        carry, y = rx.sequence_scan(lambda c, row: (c + row[0], row[1]), jnp.zeros(2), x)
        return jnp.concatenate([carry, y.values])

    assert run_case(*np.int32([[1, 2], [1, 2]])).tolist() == [1, 2, 1, 1, 1, 0]
    assert jnp.isnan(run_case(*np.int32([[3, 2], [3, 2]]))).all()
    assert jnp.isnan(run_case(*np.int32([[1, 2], [2, 1]]))).all()


@pytest.mark.parametrize(("cell_type", "reverse"), [(nnx.LSTMCell, False), (nnx.GRUCell, True)])
def test_the_layer_equals_flax_on_padded_sequences(cell_type, reverse):
    x = pack_values(VALUES[:16], LENGTHS[LENGTHS > 0][:5])
    options = {"reverse": reverse, "return_carry": True}

    def run_actual(cell):
        carry, y = rx.nn.SequenceRNN(cell, **options)(x)
        return jnp.sin(y.values).sum() + jax.tree.leaves(carry)[0].sum()

    def run_expected(cell):
        rows, lengths = rx.sequence_pad(x, 7)
        carry, y = nnx.RNN(cell, keep_order=True, **options)(rows, seq_lengths=lengths)
        y = jnp.where((jnp.arange(7) < lengths[:, None])[..., None], y, 0)
        return jnp.sin(y).sum() + jax.tree.leaves(carry)[0].sum()

    cell = cell_type(3, 4, rngs=nnx.Rngs(0))
    actual, expected = (
        nnx.jit(nnx.value_and_grad(compute_loss))(cell)
        for compute_loss in (run_actual, run_expected)
    )
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected), rtol=1e-4, atol=1e-4)


X = pack_values(np.ones((3, 2), np.float32), [1, 2])


@pytest.mark.parametrize(
    ("fn", "batch", "x", "message"),
    [
        (lambda c, x: (c, x), 2, X.values, "x must be a Ragged, not ndarray"),
        (lambda c, x: (c, x), 1, rx.Ragged(X, [0, 2]), "is nested"),
        (lambda c, x: (c, x), 3, X, "x has length 2, but init has 3 rows"),
        (lambda c, x: (c, x), 2, [X, pack_values(X.values, [2, 1])], r"x\[1\] differs"),
        (lambda c, x: c, 2, X, "must return a pair"),
        (lambda c, x: ([c], x), 2, X, "must return a carry like init"),
        (lambda c, x: (x, x), 2, X, r"float32 of shape \(\), but returns float32 of shape \(2,\)"),
    ],
)
def test_errors_name_the_invalid_argument(fn, batch, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rx.sequence_scan(fn, jnp.zeros(batch), x)
