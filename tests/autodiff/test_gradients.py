import gc
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_array_equal

import rowax as rx
from rowax._src.autodiff import attach_sparse_form

TABLE = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)
IDS = np.array([[1, 5, 1], [6, 0, 3]], np.int32)
OUT_OF_RANGE_IDS = np.array([-1, 7, 2, -9, 100], np.int32)


def compute_score(rows):
    return jnp.sin(jnp.nan_to_num(rows.astype(jnp.float32))).sum()


def sum_in_scan(function, xs):
    return lax.scan(lambda total, x: (0.9 * total + function(x), None), 0.0, xs)[0]


@jax.custom_vjp
def gather_with_custom_vjp(table, ids):
    return table[ids]


gather_with_custom_vjp.defvjp(
    lambda table, ids: (table[ids], ids),
    lambda ids, cotangent: (jnp.zeros(TABLE.shape).at[ids].add(2 * cotangent), None),
)

SPARSE = {
    "index": lambda t, i: compute_score(t[i]),
    "take": lambda t, i: compute_score(jnp.take(t, i, axis=0)),
    "summed": lambda t, i: compute_score(t[i].sum(1)),
    "weighted mean": lambda t, i: compute_score((t[i] * (i > 0)[..., None]).mean(1)),
    "per column": lambda t, i: compute_score((t[i] * jnp.arange(4)).sum(0)),
    "wraps and clamps": lambda t, i: compute_score(t[OUT_OF_RANGE_IDS]),
    "fills": lambda t, i: compute_score(jnp.take(t, OUT_OF_RANGE_IDS, axis=0)),
    "clips": lambda t, i: compute_score(jnp.take(t, OUT_OF_RANGE_IDS, axis=0, mode="clip")),
    "narrow ids": lambda t, i: compute_score(t[i.astype(jnp.uint8)]),
    "scalar id": lambda t, i: (
        compute_score(t[i[0, 1]]) + compute_score(t[i[0, 1] + 50]) + compute_score(t[-i[0, 1]])
    ),
    "with static rows": lambda t, i: (
        compute_score(t[i]) + compute_score(t[2]) + compute_score(t[1:6:2])
    ),
    "jit": lambda t, i: jax.jit(lambda t: compute_score(jax.jit(lambda t: 2 * t)(t)[i]))(t),
    "remat": lambda t, i: jax.checkpoint(lambda t: compute_score(t[i]))(t),
    "vmap": lambda t, i: compute_score(jax.vmap(lambda row: t[row])(i)),
    "vmap of scalars": lambda t, i: compute_score(jax.vmap(lambda n: t[n])(OUT_OF_RANGE_IDS)),
    "nested scan": lambda t, i: sum_in_scan(
        lambda row: sum_in_scan(lambda n: compute_score(t[n]), row), i
    ),
    "empty scan": lambda t, i: sum_in_scan(lambda row: compute_score(t[row]), i[:0]),
    "carried through scan": lambda t, i: compute_score(lax.scan(lambda t, r: (t, t[r]), t, i)[1]),
    "fori_loop": lambda t, i: lax.fori_loop(0, 2, lambda n, x: x + compute_score(t[i[n]]), 0.0),
    "cond": lambda t, i: lax.cond(
        i[0, 0] > 0, lambda: compute_score(t[i]), lambda: compute_score(t[i[0]])
    ),
    "cond not taken": lambda t, i: lax.cond(i[0, 0] > 9, lambda: compute_score(t[i]), lambda: 0.0),
    "vmap of cond": lambda t, i: jax.vmap(
        lambda r: lax.cond(
            r[0] > 2, lambda: compute_score(t[r]), lambda: 2 * compute_score(t[r[:1]])
        )
    )(i).sum(),
    "scaled": lambda t, i: compute_score((-t * i[0, 1] / 3)[i]),
    "twice": lambda t, i: compute_score(t[i]) * compute_score(rx.lookup_pool(t, i, "sqrt")),
    "reshaped": lambda t, i: compute_score(t.reshape(7, 2, 2)[i]),
    "split and concatenated": lambda t, i: compute_score(
        rx.lookup(jnp.concatenate([t[3:], t[:3]]), i)
    ),
    "custom_vjp": lambda t, i: compute_score(gather_with_custom_vjp(t, i)),
}
DENSE = {
    "tied": (lambda t, i: compute_score(t[i] @ t.T), "dot_general"),
    "columns": (lambda t, i: compute_score(t[:, i[0] % 4]), "scatter-add"),
    "elements": (lambda t, i: compute_score(t[i, i % 4]), "scatter-add"),
    "part of a row": (lambda t, i: compute_score(t[:, :2][i]), "pad"),
    "norm": (lambda t, i: compute_score(t[i]) + jnp.linalg.norm(t), "mul"),
    "scaled by column": (lambda t, i: compute_score((t * jnp.arange(4))[i]), "mul"),
    "decayed in scan": (
        lambda t, i: compute_score(lax.scan(lambda t, r: (t / 2, t[r]), t, i)[1]),
        "`",
    ),
    "transposed": (lambda t, i: compute_score(t.T[i % 4]), "transpose"),
}


def check_gradient(loss, sparse):
    expected = jax.jit(jax.value_and_grad(loss))(TABLE, IDS)
    actual = jax.jit(rx.value_and_grad(loss))(TABLE, IDS)
    assert isinstance(actual[1], rx.SparseRows) == sparse
    rx.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SPARSE)
def test_lookups_stay_sparse(name):
    check_gradient(SPARSE[name], sparse=True)


@pytest.mark.parametrize("name", DENSE)
def test_other_uses_are_dense_and_named(name):
    loss, primitive = DENSE[name]
    check_gradient(loss, sparse=False)
    with pytest.raises(ValueError, match=f"names table, but its gradient is dense: `?{primitive}"):
        rx.grad(lambda p: loss(p["table"], jnp.asarray(IDS)), sparse="table")({"table": TABLE})


def make_random_program(rng, depth):
    """A loss of `(table, ids[2, 3])`, and whether all its uses are lookups."""
    if depth == 0:
        if rng.random() < 0.08:
            return rng.choice(list(DENSE.values()))[0], False
        return rng.choice(list(SPARSE.values())), True
    (f, f_sparse), (g, g_sparse) = (
        make_random_program(rng, d) for d in (depth - 1, rng.randrange(depth))
    )

    def stack_shifted(ids):
        return jnp.stack([ids, (ids + 3) % 7])

    unary = [
        jax.jit(f),
        jax.checkpoint(f),
        lambda t, i: f(t * 1.5, i),
        lambda t, i: sum_in_scan(lambda i: f(t, i), stack_shifted(i)),
        lambda t, i: jax.vmap(lambda i: f(t, i))(stack_shifted(i)).mean(),
    ]
    binary = [
        lambda t, i: f(t, i) + jnp.cos(g(t, i)),
        lambda t, i: lax.cond(i[0, 1] > 2, f, g, t, i),
    ]
    program = rng.choice(unary + binary)
    return program, f_sparse and (g_sparse or program in unary)


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_equal_jax_grad(seed):
    check_gradient(*make_random_program(random.Random(seed), depth=3))


@pytest.mark.parametrize(
    "read",
    [
        lambda t, i: t[i],
        lambda t, i: t[i].mean(1),
        lambda t, i: jnp.take(t, i, axis=0).sum(1),
        lambda t, i: jnp.take(t, i, axis=0, fill_value=2).sum(0),
        lambda t, i: ((i > 0)[..., None] * jnp.take(t, i, axis=0, mode="clip")).sum(1),
        lambda t, i: (t[i] * t[i][..., :1]).sum(1),
    ],
)
def test_large_jax_lookups_read_what_jax_reads(read):
    ids = np.random.default_rng(0).integers(-7, 7, (512, 4))
    ids[:2, 0] = [7, -8]

    def run_transform(transform):
        def compute_loss(table):
            return compute_score(read(table, ids)), read(table, ids)

        return jax.jit(transform(compute_loss, has_aux=True))(TABLE)

    ((_, rows), gradient), ((_, expected_rows), expected) = (
        run_transform(rx.value_and_grad),
        run_transform(jax.value_and_grad),
    )
    np.testing.assert_allclose(rows, expected_rows, rtol=1e-4, atol=1e-4)
    rx.testing.assert_close(gradient, expected, rtol=1e-3, atol=1e-3)


def test_a_jax_sum_of_rows_becomes_the_pooling_kernel():
    step = rx.value_and_grad(lambda table: compute_score(table[np.zeros((512, 4), int)].sum(1)))
    assert "rowax_pool" in str(jax.make_jaxpr(step)(TABLE))


INDEXING = [
    lambda t, i: lax.dynamic_index_in_dim(t, i[0]),
    lambda t, i: lax.dynamic_slice_in_dim(t, i[1], 3)[np.array([2, 0])],
    lambda t, i: jax.vmap(lambda n: lax.dynamic_slice_in_dim(t, n, 2))(i),
    *(
        lambda t, i, mode=mode: lax.gather(
            t, i[:, None], lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 1), mode=mode
        )
        for mode in ("clip", "fill", "promise_in_bounds")
    ),
    lambda t, i: t[1:].at[i].get(mode="clip", wrap_negative_indices=False),
    lambda t, i: rx.lookup(t[1:], i),
]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_every_index_type_reaches_the_right_rows(dtype):
    limits = np.iinfo(dtype)
    ids = np.array([min(limits.max, 60_000), min(limits.max, 2**31 + 5), 0, 5], dtype)

    def compute_loss(table, ids):
        return sum((n + 1) * compute_score(read(table, ids)) for n, read in enumerate(INDEXING))

    @jax.jit
    def compute_both(table, ids):
        value, gradient = rx.value_and_grad(compute_loss)(table, ids)
        # With int8 and int16, jax.grad itself misplaces a dynamic slice on a table this long.
        reference_ids = ids.astype(np.int32) if limits.bits < 32 else ids
        return (value, gradient.to_dense()), jax.value_and_grad(compute_loss)(table, reference_ids)

    with jax.enable_x64(limits.bits == 64):
        table = np.random.default_rng(0).normal(size=(70_000, 1)).astype(np.float32)
        rx.testing.assert_close(*compute_both(table, ids), rtol=1e-4, atol=1e-4)


def test_a_backward_rule_can_attach_a_sparse_form():
    ids = np.array([0, -1, 2, -1, -1, -1, -1], np.int32)
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (attach_sparse_form(g, ids, g),))

    def compute_loss(table):
        return (identity(table) * (ids >= 0)[:, None]).sum()

    assert isinstance(jax.jit(rx.grad(compute_loss))(TABLE), jax.Array)
    selected = rx.grad(compute_loss, sparse=True)(jnp.asarray(TABLE))
    assert selected.coalesce().ids.tolist()[:3] == [0, 2, 7]
    rx.testing.assert_close(selected, jax.vmap(jax.grad(compute_loss))(TABLE[None])[0])


def test_cast_to_bfloat16_is_summed_in_float32():
    def compute_loss(table):
        return table.astype(jnp.bfloat16)[jnp.zeros(1001, int)].astype(jnp.float32).sum()

    gradient = rx.grad(compute_loss)(jnp.asarray(TABLE))
    assert gradient.dtype == jnp.float32
    assert gradient.to_dense()[0, 0] == 1001


def test_a_branch_that_is_not_taken_lists_no_rows():
    gradient = rx.grad(SPARSE["cond not taken"])(jnp.asarray(TABLE), jnp.asarray(IDS))
    assert (gradient.ids == 7).all()


def test_sliced_and_unused_leaves_are_dense_unless_named():
    params = {"sliced": jnp.asarray(TABLE), "unused": jnp.asarray(TABLE)}

    def compute_loss(params):
        return compute_score(params["sliced"][:3]) + compute_score(params["sliced"][5])

    assert all(isinstance(leaf, jax.Array) for leaf in rx.grad(compute_loss)(params).values())
    selected = rx.grad(compute_loss, sparse=["sliced", "unused"])(params)
    assert all(isinstance(leaf, rx.SparseRows) for leaf in selected.values())
    rx.testing.assert_close(selected, jax.grad(compute_loss)(params))


def test_arguments_are_as_in_jax():
    def compute_loss(ids, table, scale, *, power):
        if scale > 0:  # Python control flow works without jit.
            return (scale * table[ids] ** power).sum(), {"note": ids}
        raise AssertionError

    arguments = (IDS, jnp.asarray(TABLE), 2.0)
    for transform, reference in [(rx.grad, jax.grad), (rx.value_and_grad, jax.value_and_grad)]:
        actual, expected = (
            f(compute_loss, (-1, 1), True)(*arguments, power=2) for f in (transform, reference)
        )
        rx.testing.assert_close(actual, expected)


def test_gradient_of_a_sparse_gradient():
    def compute_outer_gradient(transform):
        def compute_loss(table):
            stepped = table - 0.1 * transform(SPARSE["summed"])(table, IDS)
            return compute_score(stepped)

        return jax.jit(jax.grad(compute_loss))(TABLE)

    rx.testing.assert_close(compute_outer_gradient(rx.grad), compute_outer_gradient(jax.grad))


def test_a_model_without_tables_compiles_to_jax_grad():
    def trace_program(transform):
        return str(jax.make_jaxpr(transform(lambda w: jnp.tanh(w[:3] @ w.T).sum()))(TABLE))

    assert len(trace_program(rx.grad).splitlines()) == len(trace_program(jax.grad).splitlines())


def test_a_step_passes_jax_strictest_checks():
    def compute_loss(table, ids):
        return (
            SPARSE["nested scan"](table, ids)
            + SPARSE["cond"](table, ids)
            + SPARSE["twice"](table, ids)
        )

    @jax.jit
    def run_step(table, ids):
        tx = optax.chain(rx.optim.clip_by_global_norm(9.0), rx.optim.adagrad(0.1))
        return table + tx.update(rx.grad(compute_loss)(table, ids), tx.init(table))[0]

    with (
        jax.checking_leaks(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        changed = run_step(TABLE, IDS) != TABLE
    assert_array_equal(np.flatnonzero(changed.all(axis=1)), np.unique(IDS))


def test_disabled_jit():
    with jax.disable_jit():
        gradient = rx.grad(lambda table: rx.lookup(table, [1, 1]).sum())(jnp.ones((3, 1)))
        assert_array_equal(gradient.to_dense()[:, 0], [0, 2, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.grad(lambda x: x)(TABLE), "real scalar"),
        (lambda: rx.grad(jnp.sum)(IDS), "float inputs"),
        (lambda: rx.grad(jnp.sum, 1)(TABLE), "argnums"),
        (lambda: rx.grad(jnp.sum, has_aux=True)(TABLE), "pair"),
        (lambda: rx.grad(jnp.sum, sparse="embedding")(TABLE), "matches no leaf"),
        (lambda: rx.grad(jnp.sum)(nnx.Embed(3, 4, rngs=nnx.Rngs(0))), r"rowax\.nn\.grad"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_eager_gradients_of_equal_shape_do_not_share_ids_constants_and_rules():
    def make_scaled_identity(slope):
        identity = jax.custom_vjp(lambda rows: rows)
        identity.defvjp(lambda rows: (rows, None), lambda _, cotangent: (slope * cotangent,))
        return identity

    table = jnp.asarray(TABLE)
    for ids, factor, slope in [
        (IDS, 2.0, 1.0),
        (IDS[::-1] // 2, 2.0, 1.0),
        (IDS, 3.0, 1.0),
        (IDS, 3.0, 5.0),
    ]:

        def compute_loss(table, ids=ids, factor=factor, slope=slope):
            return factor * compute_score(make_scaled_identity(slope)(table[ids]))

        actual = rx.grad(compute_loss)(table)
        assert isinstance(actual, rx.SparseRows)
        rx.testing.assert_close(actual, jax.grad(compute_loss)(table))


def test_eager_gradients_keep_no_table_alive():
    table = jnp.ones((7, 4))
    alive = weakref.ref(table)
    rx.grad(lambda table: rx.lookup_pool(table, IDS, weights=table[IDS][..., 0]).sum())(table)
    del table
    gc.collect()
    assert alive() is None
