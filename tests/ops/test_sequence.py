"""Every sequence operator against a loop over the sequences, under each transformation."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import rowax as rx
from rowax._src.ops.sequence import lookup_conv_max
from rowax.testing import assert_close

OFFSETS = np.int32([0, 0, 3, 4, 4, 9, 9])
CAPACITY, MAX_LENGTH = 12, 6


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def make_filter(values):
    return draw_normal(4 * int(np.prod(values.shape[1:])), 3, seed=1).astype(values.dtype)


def make_counts(offsets):
    return jnp.arange(offsets.shape[0] - 1) % 3


def pad_and_unpad(x):
    padded, lengths = rx.sequence_pad(x, MAX_LENGTH, pad_value=np.nan)
    return rx.sequence_unpad(padded, lengths, capacity=x.capacity).values


def expand_rows(x):
    return rx.sequence_expand(rx.sequence_pool(x, "first"), x.lengths, capacity=x.capacity)


def as_one_head(values):
    return values.reshape(values.shape[0], 1, int(np.prod(values.shape[1:])))


def attend_packed(x):
    heads = x.with_values(as_one_head(x.values))
    return rx.sequence_attention(heads, heads, heads, causal=True).values


def attend_sequence(rows):
    heads = as_one_head(rows).astype(jnp.promote_types(rows.dtype, np.float32))
    scores = heads[:, 0] @ heads[:, 0].T / heads.shape[2] ** 0.5
    weights = jax.nn.softmax(scores, where=np.tri(len(rows), dtype=bool))
    return as_one_head(weights @ heads[:, 0]).astype(rows.dtype)


def apply_cell(carry, row):
    return (jnp.tanh(carry + row),) * 2


def scan_packed(x):
    init = jnp.zeros((x.num_sequences, *x.values.shape[1:]), x.values.dtype)
    return rx.sequence_scan(apply_cell, init, x)[1].values


MODES = ("sum", "mean", "sqrt", "max", "first", "last")
OPERATORS = {
    mode: functools.partial(rx.sequence_pool, mode=mode, pad_value=7) for mode in MODES
} | {
    "softmax": lambda x: rx.sequence_softmax(x).values,
    "reverse": lambda x: rx.sequence_reverse(x).values,
    "conv": lambda x: rx.sequence_conv(x, make_filter(x.values), window=4).values,
    "pad": lambda x: rx.sequence_pad(x, MAX_LENGTH, pad_value=7)[0],
    "unpad": pad_and_unpad,
    "attention": attend_packed,
    "scan": scan_packed,
    "expand rows": expand_rows,
    "expand": lambda x: (
        rx.sequence_expand(x, make_counts(x.offsets), capacity=2 * x.capacity).values
    ),
}


def run_packed(name, values, offsets):
    return OPERATORS[name](rx.Ragged.unchecked(values, offsets))


def convolve_sequence(rows, filter, window, start):
    width, reach = len(filter) // window, abs(start) + window
    rows = jnp.pad(rows.reshape(len(rows), width), ((reach, reach), (0, 0)))
    taps = [rows[reach + start + j :][: len(rows) - 2 * reach] for j in range(window)]
    return jnp.concatenate(taps, axis=1) @ filter


def run_reference(name, values, offsets=OFFSETS):
    sequences = [values[a:b] for a, b in itertools.pairwise(offsets)]

    def pad_rows(parts, size, value=0):
        rows = jnp.concatenate(parts)
        return jnp.pad(
            rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1), constant_values=value
        )

    pools = {
        "sum": lambda rows: rows.sum(0),
        "mean": lambda rows: rows.mean(0),
        "sqrt": lambda rows: rows.sum(0) / len(rows) ** 0.5,
        "max": lambda rows: jnp.take_along_axis(rows, rows.argmax(0)[None], 0)[0],
        "first": lambda rows: rows[0],
        "last": lambda rows: rows[-1],
    }
    maps = {
        "softmax": lambda rows: jax.nn.softmax(rows, axis=0),
        "reverse": lambda rows: rows[::-1],
        "conv": lambda rows: convolve_sequence(rows, make_filter(values), 4, -2),
        "unpad": lambda rows: rows,
        "attention": attend_sequence,
        "scan": lambda rows: jax.lax.scan(apply_cell, jnp.zeros_like(rows[0]), rows)[1],
        "expand rows": lambda rows: jnp.broadcast_to(rows[0], rows.shape),
    }
    if name in pools:
        pad = jnp.full(values.shape[1:], 7, values.dtype)
        return jnp.stack([pools[name](rows) if len(rows) else pad for rows in sequences])
    if name in maps:
        return pad_rows([maps[name](rows) for rows in sequences if len(rows)], len(values))
    if name == "pad":
        return jnp.stack([pad_rows([rows], MAX_LENGTH, 7) for rows in sequences])
    return pad_rows(
        [rows for b, rows in enumerate(sequences) for _ in range(b % 3)], 2 * len(values)
    )


def compute_with_gradients(function, values, *rest, padding=0):
    """Return each operator's result and gradient. Cotangents are `padding` in padding rows."""
    results, gradients = {}, {}
    for name in OPERATORS:
        result, pullback = jax.vjp(lambda values, name=name: function(name, values, *rest), values)
        cotangent = draw_normal(*result.shape).astype(result.dtype)
        if len(result) == CAPACITY:
            cotangent[OFFSETS[-1] :] = padding
        results[name], (gradients[name],) = result, pullback(cotangent)
    return results, gradients


def compute_total(function, values, *rest, without=()):
    names = [name for name in OPERATORS if name not in without]
    return sum(jnp.sin(function(name, values, *rest)).sum() for name in names)


def make_values(*row_shape, dtype=np.float32, seed=0):
    values = draw_normal(CAPACITY, *row_shape, seed=seed)
    values[OFFSETS[-1] :] = np.nan
    return values.astype(dtype)


@pytest.mark.parametrize(
    ("row_shape", "dtype"),
    [((), "float32"), ((2, 2), "bfloat16"), ((4,), "float16"), ((4,), "float64")],
)
def test_values_and_gradients_ignore_nan_in_padding_rows(row_shape, dtype):
    with jax.enable_x64(dtype == "float64"):
        values = make_values(*row_shape, dtype=jnp.dtype(dtype))
        expected = jax.jit(functools.partial(compute_with_gradients, run_reference))(values)
        operators = jax.jit(functools.partial(compute_with_gradients, run_packed, padding=np.nan))
        for kernels in ("auto", "xla"):
            with rx.implementation(kernels):
                actual = operators(values, OFFSETS)
            assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {dtype}
            assert_close(actual, expected)


def test_vmap_scan_and_remat():
    values = np.stack([make_values(4), make_values(4, seed=1)])
    offsets = np.stack([OFFSETS, np.int32([0, 1, 1, 7, 7, 7, 8])])

    def compute_loss(values, offsets):
        return compute_total(run_packed, values, offsets)

    def compute_scan_loss(values):
        return jax.lax.map(
            lambda example: jax.checkpoint(compute_loss)(*example), (values, offsets)
        ).sum()

    def compute_reference_loss(values):
        return sum(compute_total(run_reference, values[i], offsets[i]) for i in range(2))

    expected = jax.jit(jax.value_and_grad(compute_reference_loss))(values)
    for function in (
        compute_scan_loss,
        lambda values: jax.vmap(compute_loss)(values, offsets).sum(),
    ):
        assert_close(jax.jit(rx.value_and_grad(function))(values), expected)


def test_forward_over_reverse_mode():
    def compute_hvp(function, *rest):
        reverse_only = ("attention", "scan")
        gradient = jax.grad(
            lambda values: compute_total(function, values, *rest, without=reverse_only)
        )
        return jax.jvp(gradient, (make_values(4),), (make_values(4, seed=1),))[1]

    expected = jax.jit(lambda: compute_hvp(run_reference))()
    assert_close(jax.jit(lambda: compute_hvp(run_packed, OFFSETS))(), expected, atol=1e-4)


@pytest.mark.parametrize(("capacity", "count"), [(0, 0), (0, 2), (3, 0), (3, 2)])
def test_batches_with_no_rows(kernel_set, capacity, count):
    values, offsets = np.full((capacity, 4), np.nan, np.float32), np.zeros(count + 1, np.int32)
    results, gradients = jax.jit(functools.partial(compute_with_gradients, run_packed))(
        values, offsets
    )
    assert not np.any(list(gradients.values()))
    for name, result in results.items():
        padded = name in (*MODES, "pad")
        assert len(result) == (count if padded else 2 * capacity if name == "expand" else capacity)
        assert (np.asarray(result) == (7 if padded else 0)).all(), name


def test_invalid_offsets_give_nan(kernel_set):
    operators = jax.jit(functools.partial(compute_with_gradients, run_packed))
    extremes = [-(2**31), -1, 0, 3, 12, 13, 2**31 - 1]
    invalid_offsets = np.random.default_rng(0).choice(extremes, (20, 7)).astype(np.int32)
    for offsets in [
        np.int32([0, 0, 3, 4, 4, 9, 13]),
        np.int32([0, 2, 1, 4, 4, 9, 9]),
        *invalid_offsets,
    ]:
        results, _ = operators(draw_normal(CAPACITY), offsets)
        assert [name for name, result in results.items() if not np.isnan(result).any()] == []


def test_export_with_a_symbolic_batch_and_capacity():
    def compute_gradient(values, offsets):
        return jax.value_and_grad(lambda values: compute_total(run_packed, values, offsets))(values)

    capacity, count = jax.export.symbolic_shape("capacity, count")
    shapes = jax.ShapeDtypeStruct((capacity, 4), "f"), jax.ShapeDtypeStruct((count + 1,), "i")
    exported = jax.export.export(jax.jit(compute_gradient), platforms=["cpu", "cuda", "tpu"])(
        *shapes
    )
    expected = jax.jit(jax.value_and_grad(lambda values: compute_total(run_reference, values)))
    assert_close(exported.call(make_values(4), OFFSETS), expected(make_values(4)))


def test_on_a_mesh():
    mesh, specs = jax.make_mesh((2,), ("batch",)), (jax.P("batch"), jax.P())
    expected = jax.jit(jax.value_and_grad(functools.partial(compute_total, run_reference)))(
        make_values(4)
    )
    step = jax.value_and_grad(functools.partial(compute_total, run_packed))

    @jax.shard_map(mesh=mesh, out_specs=jax.P("batch"), in_specs=specs)
    def compute_local_gradient(values, offsets):
        return step(values, offsets)[1]

    with jax.set_mesh(mesh):
        assert_close(jax.jit(step)(*jax.device_put((make_values(4), OFFSETS), specs)), expected)
        doubled = jax.device_put((np.tile(make_values(4), (2, 1)), OFFSETS), specs)
        assert_close(jax.jit(compute_local_gradient)(*doubled), np.tile(expected[1], (2, 1)))


def test_a_gpu_gets_no_loops():
    step = jax.jit(
        jax.grad(functools.partial(compute_total, run_packed, without=("attention", "scan")))
    )
    shapes = jax.ShapeDtypeStruct((1 << 16, 64), "f"), jax.ShapeDtypeStruct((129,), "i")
    assert "while" not in step.trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("lengths", "width", "features", "window", "start"),
    [
        ([0, 1, 900, 2, 0, 1500], 70, 100, 3, -1),
        ([1] * 100 + [2, 3], 3, 17, 5, -4),
        ([1, 2, 3, 9], 3, 2, 2, 2),
        ([1, 2, 3, 9], 3, 2, 2, -3),
    ],
)
def test_conv_shapes_and_windows_beyond_the_row(lengths, width, features, window, start):
    segment_ids = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(segment_ids))[:, None] + start + np.arange(window)
    taps = positions.clip(0, len(segment_ids) - 1)
    inside = (taps == positions) & (segment_ids[taps] == segment_ids[:, None])

    def convolve_reference(values, filter, bias):
        return (values[taps] * inside[..., None]).reshape(len(values), -1) @ filter + bias

    def convolve_packed(values, filter, bias):
        x = rx.Ragged.from_lengths(values, lengths)
        return rx.sequence_conv(x, filter, window=window, start=start, bias=bias).values

    @jax.jit(static_argnums=0)
    def compute_results(function):
        inputs = (
            draw_normal(len(segment_ids), width),
            draw_normal(window * width, features),
            draw_normal(features),
        )
        out, pullback = jax.vjp(function, *inputs)
        return out, pullback(draw_normal(*out.shape, seed=1))

    for kernels in ("auto", "xla"):
        with rx.implementation(kernels):
            assert_close(
                compute_results(convolve_packed), compute_results(convolve_reference), atol=1e-3
            )


def test_convolutions_second_derivatives():
    def compute_loss(values, filter, bias):
        x = rx.Ragged(values, OFFSETS)
        return jnp.sin(rx.sequence_conv(x, filter, window=2, bias=bias).values).sum()

    with jax.enable_x64():
        inputs = [draw_normal(*shape).astype(float) for shape in ((CAPACITY, 4), (8, 4), (4,))]
        check_grads(jax.jit(compute_loss), inputs, order=2, modes=["rev"])


def test_the_fused_convolution_takes_padding_and_a_padded_table(kernel_set):
    params = rx.sharding.PaddedTable(draw_normal(8, 8), 5), draw_normal(24, 7, seed=1)

    def run_fused(table, ids, filter):
        return lookup_conv_max(table, ids, filter, window=3, padding_idx=2)

    def run_unfused(table, ids, filter):
        words = rx.lookup(table, ids, padding_idx=2)
        return rx.sequence_pool(rx.sequence_conv(words, filter, window=3), "max")

    def compute_results(operator):
        ids = rx.Ragged(np.int32([2, 4, 2, 2, 1, 0, 3]), [0, 3, 4, 7])
        return jax.jit(rx.value_and_grad(lambda p: jnp.sin(operator(p[0], ids, p[1])).sum()))(
            params
        )

    assert_close(compute_results(run_fused), compute_results(run_unfused))
    past_end = rx.Ragged(jnp.array([1, 5]), [0, 1, 2])
    assert np.isnan(run_fused(params[0], past_end, params[1])).all(axis=1).tolist() == [False, True]
