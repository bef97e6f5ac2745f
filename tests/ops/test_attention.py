"""`sequence_attention` against `jax.nn.dot_product_attention` on each sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import rowax as rx
from rowax._src import kernels
from rowax.testing import assert_close

pytestmark = pytest.mark.default_flags


def make_sequences(lengths, heads, width, seed, padding=5):
    """Return random sequences whose padding rows are NaN."""
    values = np.random.default_rng(seed).normal(size=(sum(lengths) + padding, heads, width))
    values[sum(lengths) :] = np.nan
    return rx.Ragged.from_lengths(values.astype(np.float32), lengths)


def attend_reference(q, k, v, **options):
    """Compute attention on sequences padded to the longest, with a key mask."""

    def make_indices(x):
        positions = np.arange(max(x.lengths))
        is_valid = positions < x.lengths[:, None]
        return np.minimum(x.offsets[:-1, None] + positions, x.offsets[-1] - 1), is_valid

    (rows, is_query), (keys, is_key) = make_indices(q), make_indices(k)
    padded = jax.nn.dot_product_attention(
        q.values[rows], k.values[keys], v.values[keys], mask=is_key[:, None, None], **options
    )
    outputs = (padded * (k.lengths > 0)[:, None, None, None])[is_query]
    return jnp.pad(outputs, ((0, q.capacity - len(outputs)), (0, 0), (0, 0)))


def compute_value_and_gradients(function, *inputs):
    cotangent = make_sequences(inputs[0].lengths, *inputs[0].values.shape[1:], seed=9).values

    @jax.jit
    def run_vjp(*arrays):
        outputs, pullback = jax.vjp(
            lambda *x: function(*map(rx.Ragged.with_values, inputs, x)), *arrays
        )
        return outputs, pullback(cotangent)

    return run_vjp(*(x.values for x in inputs))


CASES = {
    # Query lengths, key lengths, heads, key heads, width.
    "several chunks and empty sequences": ([0, 450, 1, 33, 0, 97], None, 2, 2, 12),
    "shared heads and other lengths": ([3, 70, 0, 400, 40], [420, 9, 5, 101, 0], 4, 2, 5),
    "one candidate each": ([1] * 6, [0, 3, 130, 1, 17, 8], 2, 1, 12),
}


@pytest.mark.parametrize(
    ("name", "causal"), [*zip(CASES, [True, False, False], strict=True), (list(CASES)[1], True)]
)
def test_values_and_gradients(name, causal, kernel_set):
    lengths, key_lengths, heads, groups, width = CASES[name]
    q, (k, v) = (
        make_sequences(lengths, heads, width, 0),
        (make_sequences(key_lengths or lengths, groups, width, n) for n in (1, 2)),
    )
    actual = compute_value_and_gradients(
        lambda *x: rx.sequence_attention(*x, causal=causal).values, q, k, v
    )
    expected = compute_value_and_gradients(
        lambda *x: attend_reference(*x, is_causal=causal), q, k, v
    )
    assert_close(actual, expected, rtol=1e-4, atol=2e-5)


def test_large_scores_are_stable_and_a_nan_stays_in_its_sequence(kernel_set):
    x = make_sequences([40, 30, 20], 1, 12, 0)
    ones, corrupt = x.with_values(np.ones_like(x.values)), x.values.copy()
    corrupt[50] = np.nan
    outputs, (_, _, value_grads) = compute_value_and_gradients(
        lambda *x: rx.sequence_attention(*x, scale=2.0**40).values,
        ones,
        ones,
        x.with_values(corrupt),
    )
    cotangent = make_sequences(x.lengths, 1, 12, 9).values
    for rows in (slice(0, 40), slice(70, 90)):  # Equal scores, however large, weigh equally.
        assert_close(outputs[rows], np.broadcast_to(x.values[rows].mean(0), outputs[rows].shape))
        assert_close(
            value_grads[rows], np.broadcast_to(cotangent[rows].mean(0), outputs[rows].shape)
        )
    assert np.isnan(outputs[40:70]).all()


def test_a_learned_scale_gets_its_gradient():
    x = make_sequences([40, 30, 20], 1, 12, 0)
    actual = jax.grad(lambda scale: rx.sequence_attention(x, x, x, scale=scale).values.sum())(0.3)
    expected = jax.jit(jax.grad(lambda scale: attend_reference(x, x, x, scale=scale).sum()))(0.3)
    assert_close(actual, expected, rtol=1e-4)


def test_lengths_do_not_retrace_and_invalid_ones_give_nan(kernel_set):
    values, traces = make_sequences([90], 1, 12, 0).values, []

    @jax.jit
    def attend(key_offsets, value_offsets):
        traces.append(None)
        k, v = rx.Ragged(values, key_offsets), rx.Ragged(values, value_offsets)
        return rx.sequence_attention(k, k, v).values

    valid, other, overflowing = np.int32([[0, 40, 70, 90], [0, 0, 1, 90], [0, 40, 70, 96]])
    assert np.isfinite([attend(valid, valid), attend(other, other)]).all()
    assert np.isnan([attend(valid, other), attend(overflowing, overflowing)]).all()
    assert len(traces) == 1


def test_memory_is_linear_in_the_rows(kernel_set):
    def compute_loss(values, offsets):
        x = rx.Ragged(values, offsets)
        return rx.sequence_attention(x, x, x).values.sum()

    values = jax.ShapeDtypeStruct((1 << 16, 1, 12), np.float32)
    compiled = jax.jit(jax.grad(compute_loss)).lower(values, np.int32([0, 1 << 16])).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * values.size


@pytest.mark.parametrize(
    ("k", "v", "message"),
    [
        (make_sequences([2, 1], 3, 2, 0), None, "G divides H"),
        (make_sequences([3], 2, 2, 0), None, "equally many sequences"),
        (make_sequences([2, 1], 2, 2, 0), make_sequences([1, 2], 2, 2, 0), "same lengths"),
        (rx.Ragged(np.ones((3, 2)), [0, 2, 3]), None, "add an axis"),
    ],
)
def test_invalid_shapes_raise(k, v, message):
    with pytest.raises(ValueError, match=message):
        rx.sequence_attention(make_sequences([2, 1], 2, 2, 0), k, k if v is None else v)


def test_the_layer_equals_flax_attention_with_its_weights():
    reference = nnx.MultiHeadAttention(2, 24, decode=False, rngs=nnx.Rngs(0))
    layer = rx.nn.SequenceAttention(2, 24, causal=True, rngs=nnx.Rngs(1))
    nnx.update(layer, nnx.state(reference, nnx.Param))
    x = make_sequences([40, 40], 1, 24, 0).map(lambda rows: rows[:, 0])
    batch = x.values[:80].reshape(2, 40, 24)
    expected = nnx.jit(
        lambda reference: reference(batch, mask=nnx.make_causal_mask(batch[..., 0]))
    )(reference)
    assert_close(nnx.jit(lambda layer: layer(x))(layer).values[:80], expected.reshape(80, 24))


def test_shifted_queries_equal_the_end_of_the_full_sequence(kernel_set):
    """The keys span two of the CPU kernel's chunks, and the queries start inside the first."""
    x, shift = make_sequences([450], 2, 12, 0), 370
    expected = attend_reference(x, x, x, is_causal=True)[shift:450]
    operands = x.values[shift:450], x.values, x.values, np.int32([0, 80]), x.offsets
    outputs, _ = kernels.attend(*operands, np.int32([shift]), causal=True, scale=12**-0.5)
    assert_close(outputs, expected, rtol=1e-4, atol=2e-5)


def compute_outputs_and_gradients(queries, keys, query_offsets, key_offsets):
    def compute_outputs(queries, keys):
        k = rx.Ragged.unchecked(keys, key_offsets)
        q = rx.Ragged.unchecked(queries, query_offsets)
        return rx.sequence_attention(q, k, k.map(jnp.negative), causal=True).values

    outputs, pullback = jax.vjp(compute_outputs, queries, keys)
    return outputs, pullback(jnp.cos(queries))


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, 0, None, None), (None, 0, None, 0)], ids=str)
def test_vmap_equals_a_loop_and_isolates_an_invalid_example(axes, kernel_set):
    queries = np.stack([make_sequences([40], 4, 5, seed).values for seed in range(3)])
    keys = np.stack([make_sequences([30], 2, 5, seed).values for seed in range(3, 6)])
    query_offsets = np.int32([[0, 7, 7, 40], [0, 1, 2, 3], [0, 0, 38, 39]])
    key_offsets = np.int32([[0, 9, 12, 30], [0, 5, 4, 2**31 - 1], [0, 20, 20, 25]])
    pairs = list(zip((queries, keys, query_offsets, key_offsets), axes, strict=True))
    function = jax.jit(compute_outputs_and_gradients)
    actual = jax.vmap(function, axes)(*(x if axis == 0 else x[0] for x, axis in pairs))
    expected = [function(*(x[n if axis == 0 else 0] for x, axis in pairs)) for n in range(3)]
    assert_close(actual, jax.tree.map(lambda *x: np.stack(x), *expected))
    for result in jax.tree.leaves(actual):
        assert np.isfinite(result[::2]).all()
        assert np.isnan(result[1]).all() == (axes[3] == 0)


def list_equations(jaxpr):
    nested = [x for body in jax.extend.core.subjaxprs(jaxpr) for x in list_equations(body)]
    return [*jaxpr.eqns, *nested]


def test_vmap_calls_each_kernel_once_without_a_loop():
    rows, offsets = np.ones((3, 8, 2, 4), np.float32), np.zeros((3, 3), np.int32)
    jaxpr = jax.make_jaxpr(jax.vmap(compute_outputs_and_gradients))(rows, rows, offsets, offsets)
    names = [equation.primitive.name for equation in list_equations(jaxpr.jaxpr)]
    assert names.count("rowax_attend") == names.count("rowax_attend_gradient") == 1
    assert not {"while", "scan"} & set(names)


def attend_to_self(rows):
    x = rx.Ragged.from_lengths(rows[:, None], [4, 2])
    return rx.sequence_attention(x, x, x).values


@pytest.mark.parametrize(
    ("function", "kernel_names", "indices"),
    [
        (attend_to_self, ["attend", "attend_gradient"], [0, 1, 2]),
        (
            lambda rows: rx.in_batch_softmax(rows, rows, temperature=0.5),
            ["negatives_logsumexp", "negatives_logsumexp_vjp"],
            [0, 2],
        ),
        (lambda rows: rx.top_k(rows, rows, 2)[0], ["top_k"], [0, 1]),
    ],
)
def test_bfloat16_operands_reach_the_kernels_unconverted(function, kernel_names, indices):
    jaxpr = jax.make_jaxpr(jax.grad(lambda x: function(x).sum()))(jnp.ones((6, 8), jnp.bfloat16))
    equations = {equation.primitive.name: equation for equation in list_equations(jaxpr.jaxpr)}
    for name in kernel_names:
        operands = equations[f"rowax_{name}"].invars
        assert {operands[index].aval.dtype.name for index in indices} == {"bfloat16"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_in_batch_softmax_gives_a_learned_temperature_its_gradient(dtype, kernel_set):
    queries, rows = np.random.default_rng(0).normal(size=(2, 20, 5)).astype(jnp.dtype(dtype))
    scores = np.float64(queries) @ np.float64(rows).T

    def compute_loss(temperature):
        return np.sum(
            np.logaddexp.reduce(scores / temperature, 1) - scores.diagonal() / temperature
        )

    actual = jax.jit(
        jax.value_and_grad(lambda x: rx.in_batch_softmax(queries, rows, temperature=x).sum())
    )(0.5)
    expected = compute_loss(0.5), (compute_loss(0.5 + 1e-6) - compute_loss(0.5 - 1e-6)) / 2e-6
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
