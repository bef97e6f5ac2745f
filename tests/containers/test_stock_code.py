"""Code that maps or reduces over a sparse gradient gets the dense result, or raises."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx

PARAMS = {"table": jnp.linspace(-1, 1, 18).reshape(9, 2), "bias": jnp.ones(2)}
LOSSES = {
    "indexed": lambda table, ids, weights: table[ids] * weights[..., None],
    "pooled": lambda table, ids, weights: rx.lookup_pool(table, ids, weights=weights),
}
HINT = r"rowax\.optim\.lazy"


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def get_float_leaves(tree):
    return [x for x in jax.tree.leaves(tree) if is_float(x)]


def map_all(f):
    return lambda tree: jax.tree.map(f, tree)


def map_floats(f):
    return map_all(lambda x: f(x) if is_float(x) else x)


def map_partition(f):
    def apply_map(tree):
        inexact, rest = eqx.partition(tree, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(f, inexact), rest)

    return apply_map


def wrap_optimizer(tx):
    return lambda tree: tx.update(tree, tx.init(PARAMS), PARAMS)[0]


def densify_tree(tree):
    return jax.tree.map(
        lambda x: x.to_dense() if isinstance(x, rx.SparseRows) else x,
        tree,
        is_leaf=lambda x: isinstance(x, rx.SparseRows),
    )


KEEP_ZEROS = [
    lambda x: x.clip(-1, 1),
    lambda x: -0.5 * x,
    lambda x: jnp.sign(x) * jnp.sqrt(abs(x)),
    lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    lambda x: jnp.where(jnp.isfinite(x), x, 0),
    lambda x: jnp.where(abs(x) > 0.7, x, 0),
    lambda x: x / jnp.maximum(1, jnp.linalg.norm(jnp.nan_to_num(x))),
    lambda x: x / jnp.maximum(1, jnp.linalg.norm(x, axis=-1, keepdims=True)),
    lambda x: x * jnp.array([1.0, 3.0]),
]
MAPS = [
    *(spelling(f) for f in KEEP_ZEROS for spelling in (map_floats, map_partition)),
    map_all(lambda x: x),
    map_all(jnp.nan_to_num),
    map_all(lambda x: jnp.where(jnp.isnan(x), jnp.zeros_like(x), x)),
    wrap_optimizer(optax.zero_nans()),
    lambda tree: jax.tree.map(lambda _, g: g / 4, PARAMS, tree),
    lambda tree: optax.tree.where(True, tree, optax.tree.zeros_like(tree)),
    lambda tree: jax.lax.cond(True, lambda: tree, lambda: optax.tree.zeros_like(tree)),
    lambda tree: jax.lax.scan(lambda x, _: (x, None), tree, length=2)[0],
    lambda tree: jax.tree.map(lambda x: x[0], jax.tree.map(lambda x: x[None], tree)),
    jax.lax.stop_gradient,
    jax.jit(lambda tree: tree),
    eqx.filter_jit(lambda tree: tree),
]
REDUCTIONS = [
    densify_tree,
    lambda tree: densify_tree(optax.tree.zeros_like(tree)),
    lambda tree: optax.apply_updates(PARAMS, tree),
    rx.optim.global_norm,
    lambda tree: jnp.sqrt(sum(jnp.sum(x**2) for x in get_float_leaves(tree))),
    lambda tree: optax.tree.norm(eqx.filter(tree, eqx.is_inexact_array)),
    lambda tree: optax.tree.norm(get_float_leaves(tree), ord=1),
    lambda tree: [(x.max(), x.min(), abs(x).min(), x.sum(0)) for x in get_float_leaves(tree)],
    lambda tree: [jnp.count_nonzero(x) for x in get_float_leaves(tree)],
    lambda tree: jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all(),
    map_all(lambda x: jnp.isnan(x).any()),
    map_all(lambda x: jnp.linalg.norm(x) if is_float(x) else None),
]


def compute_gradients(grad, loss, ids, weights):
    def compute_total(params):
        rows = LOSSES[loss](params["table"], ids, weights)
        return jnp.sin(rows + params["bias"] if loss == "indexed" else rows).sum()

    return grad(compute_total)(PARAMS)


def draw_batch(rng, nan=False):
    ids, weights = rng.integers(0, 9, (3, 2)), rng.normal(0, 2, (3, 2)).astype(np.float32)
    ids[1, 0] = ids[0, 0]
    weights[2, 1] *= np.nan if nan else 1
    return jnp.asarray(ids), jnp.asarray(weights)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True
    ):
        assert_allclose(np.float32(actual_leaf), np.float32(expected_leaf), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_maps_that_keep_zeros_give_the_dense_result(loss, transform):
    rng = np.random.default_rng([len(loss), transform is jax.jit])
    # Every map and every reduction occurs, in a random chain.
    chains = np.array_split(rng.permutation(len(MAPS)), len(REDUCTIONS))

    def compute_results(tree):
        actual = []
        for chain, reduce in zip(chains, REDUCTIONS, strict=True):
            mapped = tree
            for index in chain:
                mapped = MAPS[index](mapped)
            actual += [reduce(tree), reduce(mapped), densify_tree(mapped)]
        return actual

    sparse = transform(lambda *batch: compute_results(compute_gradients(rx.grad, loss, *batch)))
    for nan in (False, True):
        batch = draw_batch(rng, nan)
        assert_same(sparse(*batch), compute_results(compute_gradients(jax.grad, loss, *batch)))


UNSUPPORTED = [
    *map(map_all, [lambda x: 2 * x, lambda x: x / 2, lambda x: x + 1, lambda x: -x, jnp.square]),
    *map(map_all, [lambda x: x.astype(jnp.bfloat16), lambda x: jnp.asarray(x, jnp.float32)]),
    *map(map_all, [lambda x: x.clip(-1, 1), lambda x: jnp.clip(x, -1, 1), jnp.abs, jnp.sum]),
    *map(map_all, [lambda x: x.sum(), lambda x: x.max(), lambda x: x.mean(), lambda x: x.std()]),
    *map(map_all, [jnp.linalg.norm, jnp.mean, jnp.max, lambda x: jnp.vdot(x, x), lambda x: x[:2]]),
    map_all(lambda x: x.at[3].set(jnp.zeros_like(x[3]))),
    optax.tree.norm,
    lambda tree: optax.tree.add(tree, tree),
    lambda tree: optax.tree.add(tree, PARAMS),
    lambda tree: eqx.apply_updates(PARAMS, tree),
    lambda tree: densify_tree(eqx.filter(tree, eqx.is_inexact_array)),
    lambda tree: densify_tree(map_floats(lambda x: x[..., :1])(tree)),
    lambda tree: densify_tree(map_all(jnp.isnan)(tree)),
    lambda tree: densify_tree(map_all(jnp.ravel)(tree)),
    *map(
        wrap_optimizer, [optax.clip(1), optax.clip_by_block_rms(1), optax.add_decayed_weights(0.1)]
    ),
    *map(wrap_optimizer, [optax.adaptive_grad_clip(1), optax.ema(0.9), optax.centralize()]),
]


@pytest.mark.parametrize("index", range(len(UNSUPPORTED)))
def test_unsupported_maps_raise_with_a_hint(index):
    tree = {"table": rx.SparseRows([1, 1, 3, 4], np.ones((4, 2)), 9), "bias": jnp.ones(2)}
    for run in (UNSUPPORTED[index], jax.jit(UNSUPPORTED[index])):
        with pytest.raises((TypeError, ValueError, AssertionError), match=HINT):
            run(tree)


@pytest.mark.parametrize(
    "change",
    [
        optax.tree.ones_like,
        map_floats(lambda x: x + 1e-8),
        map_floats(lambda x: x - x.mean()),
        map_partition(lambda x: x + jax.random.normal(jax.random.key(0), x.shape)),
        map_all(lambda x: jnp.flip(x, 0)),
        map_all(lambda x: jnp.roll(x, 1, 0)),
    ],
)
def test_a_result_that_is_not_sparse_raises_or_is_nan_under_jit(change):
    rows = rx.SparseRows([1, 1, 3, 4], np.ones((4, 2)), 9)
    with pytest.raises(ValueError, match=f"not sparse.*{HINT}"):
        PARAMS["table"] + change(rows)
    assert jnp.isnan(jax.jit(lambda x: PARAMS["table"] + change(x))(rows)).any()


def test_a_map_that_changes_nothing_coalesces_nothing():
    def run_step(ids, weights):
        tree = compute_gradients(rx.grad, "pooled", ids, weights)
        same = eqx.combine(*eqx.partition(jax.tree.map(lambda x: x, tree), eqx.is_array))
        assert same["table"] is tree["table"]
        return same["table"].entries.block

    with jax.checking_leaks():
        block = jax.eval_shape(run_step, *draw_batch(np.random.default_rng(0)))
    assert block.shape == (3, 2)  # One row per bag.


def test_stock_collectives_do_not_add_different_rows():
    def sum_rows(ids):
        rows = rx.SparseRows(ids, jnp.ones((1, 2)), 9)
        return jax.lax.psum(rows, "data").to_dense()

    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    with pytest.raises((TypeError, ValueError), match=HINT):
        jax.jit(jax.shard_map(sum_rows, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P()))(
            jnp.array([1, 2])
        )


def test_zeros_like_lists_no_row():
    assert_array_equal(optax.tree.zeros_like(rx.SparseRows([0, 2], [1.0, 1.0], 4)).ids, [4, 4])
