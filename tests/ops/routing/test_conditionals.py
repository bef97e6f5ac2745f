import functools
import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import rowax as rx
from rowax._src.kernels import Schedule
from rowax._src.routing import planning, windows


@pytest.fixture(params=["masked", "tiles"])
def schedule(request, monkeypatch):
    """Test-sized branches are all cheap, so force each way of running them."""
    if request.param != "masked":
        monkeypatch.setattr(planning.Plan, "_is_cheaper_than", lambda *_: False)
        monkeypatch.setattr(planning, "_MAX_TILE_ROWS", 8)
    if request.param == "parallel":
        run_tiles = windows.Partition.run_tiles

        def run_one_pass(partition, _, *arguments, loop):
            return run_tiles(partition, Schedule.ONE_PASS, *arguments, loop=loop)

        monkeypatch.setattr(windows.Partition, "run_tiles", run_one_pass)


def parametrize_schedules(*names):
    return pytest.mark.parametrize("schedule", names, indirect=True)


def make_jit(function):
    """Return a new `jit`, which no earlier test has compiled under another schedule."""
    return jax.jit(lambda *args: function(*args))


def run_reference(index, branches, *operands):
    return jax.vmap(lambda i, *row: lax.switch(i, branches, *row))(index, *operands)


def sample_normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), float)


def assert_same(actual, expected, tolerance=2e-5):
    def check_leaf(a, b):
        assert a.dtype == b.dtype
        assert_allclose(np.float64(a), np.float64(b), rtol=tolerance, atol=tolerance)

    jax.tree.map(check_leaf, actual, expected)


def wrap_in_loop(function):
    """Wrap `function` in a loop, which rules out masked execution on the full batch."""
    return lambda x: lax.fori_loop(0, 1, lambda _, x: function(x), x)


def test_alternating_rows():
    pred = np.array([[1], [0]] * 5, np.int32)
    result = rx.cond(pred, lambda x: 2 * x, lambda x: -2 * x, jnp.ones((10, 1)))
    assert result.tolist() == [[2], [-2]] * 5


@pytest.mark.parametrize("pred", [[0, 7, -1], [0.0, 0.5, np.nan], np.array([0, 1 << 32, 1])])
def test_non_zero_is_true(pred):
    assert rx.cond(pred, lambda: 1, lambda: 0).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "name", ["scale", "domain", "params", "params_all_true", "params_all_false"]
)
@parametrize_schedules("masked")
def test_matches_paddle(golden, schedule, name):
    case = golden(f"ifelse_{name}")
    names = [key for key in ("x", "w_true", "w_false") if key in case]

    def apply_cond(x, w_true=None, w_false=None):
        branches = {
            "scale": (lambda x: 2 * x, lambda x: -2 * x),
            "domain": (jnp.log, lambda x: jnp.sqrt(-x)),
        }.get(name, (lambda x: jnp.tanh(x @ w_true), lambda x: x @ w_false))
        return rx.cond(case["mask"], *branches, x)

    out, pullback = jax.vjp(make_jit(apply_cond), *(case[key] for key in names))
    assert_allclose(out, case["out"], atol=1e-5)
    for key, gradient in zip(names, pullback(case["cotangent"]), strict=True):
        assert_allclose(gradient, case[f"grad_{key}"], atol=1e-5, rtol=1e-5)


def run_experts(route, weights, index, operands):
    branches = [
        lambda x, n: {"y": jnp.tanh(x["a"] @ weights[0]) * x["b"], "n": n + 1},
        lambda x, n: {"y": x["a"], "n": n},
        lambda x, n: {"y": jax.nn.relu(x["a"] @ weights[0]) @ weights[1] + n, "n": -n},
    ]
    result = route(index, branches, operands, jnp.arange(index.shape[0]))
    return jnp.sin(result["y"]).sum(), result


def make_gradient(route):
    return make_jit(jax.value_and_grad(functools.partial(run_experts, route), (0, 2), has_aux=True))


@parametrize_schedules("masked", "tiles", "parallel")
def test_equals_vmap_of_switch_for_any_index_distribution(schedule):
    actual, expected = make_gradient(rx.switch), make_gradient(run_reference)
    weights, operands = (
        [sample_normal(0, 4, 4), sample_normal(1, 4, 4)],
        {"a": sample_normal(2, 37, 4), "b": sample_normal(3, 37)},
    )
    for seed in range(30):
        rng = np.random.default_rng(seed)
        index = rng.choice(3, 37, p=rng.dirichlet([0.4] * 3))
        assert_same(actual(weights, index, operands), expected(weights, index, operands), 1e-4)
    assert actual._cache_size() == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 0.1), (jnp.float64, 1e-12)])
@parametrize_schedules("tiles")
def test_other_precisions(schedule, dtype, tolerance):
    with jax.enable_x64(dtype == jnp.float64):
        values = (
            [sample_normal(0, 4, 4), sample_normal(1, 4, 4)],
            {"a": sample_normal(2, 9, 4), "b": sample_normal(3, 9)},
        )
        weights, operands = jax.tree.map(lambda x: x.astype(dtype) / 2, values)
        arguments = weights, jnp.arange(9) % 3, operands
        actual, expected = (
            make_gradient(route)(*arguments) for route in (rx.switch, run_reference)
        )
        assert_same(actual, expected, tolerance)


def test_low_precision_gradients_add_up_in_float32(monkeypatch):
    monkeypatch.setattr(planning, "_MAX_TILE_ROWS", 1)
    x = jnp.ones(1024, jnp.bfloat16)
    compute_total = lambda a: rx.switch(x < 0, [wrap_in_loop(lambda x: a * x)], x).sum()  # noqa: E731
    assert make_jit(jax.grad(compute_total))(x[0]) == 1024


def test_wide_branches_take_the_default_tiles():
    weights, x = (
        [sample_normal(0, 128, 512) / 11, sample_normal(1, 512, 128) / 22],
        sample_normal(2, 700, 128),
    )

    def compute_loss(route, weights, x):
        branches = [lambda x: x, lambda x: jnp.tanh(x @ weights[0]) @ weights[1]]
        return jnp.sin(route((x[:, 0] > -1).astype(int), branches, x)).sum()

    actual, expected = (
        jax.jit(jax.grad(functools.partial(compute_loss, route), (0, 1)))
        for route in (rx.switch, run_reference)
    )
    assert_same(actual(weights, x), expected(weights, x), 1e-3)
    assert "while" in actual.lower(weights, x).as_text()
    for platform in ("cuda", "tpu"):
        assert (
            "while" not in actual.trace(weights, x).lower(lowering_platforms=(platform,)).as_text()
        )


@parametrize_schedules("masked", "tiles", "parallel")
def test_no_nan_reaches_a_gradient_from_the_branch_not_taken(schedule):
    def compute_total(a, b, x):
        branches = lambda x: a * jnp.log(x), lambda x: jnp.sqrt(-x * b.mean())
        return rx.cond(x > 0, *branches, x).sum()

    gradient = make_jit(jax.grad(compute_total, (0, 1, 2)))
    for minimum in (-5.5, 0.5, -11.5):
        x = np.arange(11, dtype=np.float32) + minimum
        a, b, rows = gradient(1.0, jnp.ones(2), x)
        assert_allclose(a, np.log(x[x > 0]).sum(), rtol=1e-5)
        assert_allclose(b, np.sqrt(-x[x < 0]).sum() / 4, rtol=1e-5)
        assert_allclose(rows, np.where(x > 0, 1 / x, -0.5 / np.sqrt(abs(x))), rtol=1e-5)


@parametrize_schedules("parallel")
def test_branches_that_differ_only_in_weights_need_no_control_flow(schedule):
    def compute_loss(route, weights, shared, index, x):
        branches = [lambda x, w=w: jnp.sqrt(x @ w) * shared for w in weights]
        return jnp.nansum(route(index, branches, x))

    def run_masked(index, branches, x):
        masks = [(index == n)[:, None] for n in range(3)]
        rows = [jnp.where(m, x, sign) for m, sign in zip(masks, signs, strict=True)]
        return jnp.select(masks, [jax.vmap(f)(x) for f, x in zip(branches, rows, strict=True)])

    # Each branch gives NaN on the rows of the next. Index 3 is out of range.
    signs = np.float32([1, -1, 1])
    weights = [abs(sample_normal(n, 4, 4)) * sign for n, sign in enumerate(signs)]
    actual, expected = (
        make_jit(jax.value_and_grad(functools.partial(compute_loss, route), (0, 1, 3)))
        for route in (rx.switch, run_masked)
    )
    for seed in range(20):
        rng = np.random.default_rng(seed)
        index = rng.choice(4, 50, p=rng.dirichlet([0.3] * 4))
        arguments = (
            weights,
            sample_normal(3, 4),
            index,
            abs(sample_normal(4, 50, 4)) * signs[index % 3, None],
        )
        assert_same(actual(*arguments), expected(*arguments), 1e-4)
    assert "stablehlo.case" not in actual.lower(*arguments).as_text()


@pytest.mark.parametrize(("x", "expected"), [([3, -2, 1], [3, -1, 1]), ([-2, -2, -2], [-1] * 3)])
def test_a_loop_never_runs_on_a_row_on_which_it_would_not_terminate(x, expected):
    def count_steps(x):
        return lax.while_loop(lambda s: s[0] != 0, lambda s: (s[0] - 1, s[1] + 1), (x, 0))[1]

    x = jnp.array(x, float)
    assert rx.cond(x > 0, count_steps, lambda x: -1, x).tolist() == expected


def test_a_branch_runs_only_on_its_selected_rows():
    visited = {0: set(), 1: set(), 2: set()}

    def run_branch(index, x):
        jax.debug.callback(lambda x: visited[index].add(float(x)), x)
        return x * x

    branches = [functools.partial(run_branch, index) for index in visited]
    x, index = jnp.arange(1.0, 8.0), jnp.array([0, 2, 2, 0, 2, 2, 2])
    jax.block_until_ready(jax.value_and_grad(lambda x: rx.switch(index, branches, x).sum())(x))
    assert visited == {0: {1, 4}, 1: set(), 2: {2, 3, 5, 6, 7}}


def make_identity(rule):
    """Return an identity whose backward pass is `rule(x, cotangent)`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


def make_custom_branches(w, v):
    """Return branches with nonlinear rules. The second gives NaN for a zero cotangent."""
    shift, unit = (
        make_identity(lambda x, g: g + 0.5 * x),
        make_identity(lambda _, g: g / jnp.abs(g).sum()),
    )
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda *xw: (xw[0] @ xw[1], xw), lambda xw, g: (xw[0], 1 + jnp.outer(xw[0], g)))
    return [
        lambda x: shift(x @ w) * v,
        lambda x: unit(x * v),
        lambda x: x @ shift(w),
        lambda x: product(x, w),
        lambda x: lax.scan(lambda x, _: (unit(x @ w), None), x, length=2)[0],
        lambda x: shift(v),
    ]


@pytest.mark.default_flags
@parametrize_schedules("masked", "tiles", "parallel")
def test_custom_rules_see_each_row_once_and_no_padding_slot(schedule):
    def make_step(route):
        def compute_loss(w, v, x, index):
            return jnp.sin(route(index, make_custom_branches(w, v), x)).sum()

        return make_jit(jax.grad(compute_loss, (0, 1, 2)))

    actual, expected = make_step(rx.switch), make_step(run_reference)
    arguments = sample_normal(0, 2, 2), sample_normal(1, 2), sample_normal(2, 37, 2)
    for index in (np.arange(37) % 6, np.minimum(np.arange(37), 5), np.arange(37) % 2 * 3):
        assert_same(actual(*arguments, index), expected(*arguments, index), 1e-4)


def test_a_linear_rule_on_the_weights_does_not_copy_them_for_each_row():
    def compute_loss(w, x):
        straight_through = make_identity(lambda w, g: jnp.where(abs(w) < 1, g, 0))
        return rx.cond(x[:, 0] > 0, lambda x: x @ straight_through(w), jnp.sin, x).sum()

    text = (
        jax.jit(jax.grad(compute_loss))
        .lower(sample_normal(0, 96, 96), sample_normal(1, 64, 96))
        .as_text()
    )
    assert not re.search(r"\d\dx96x96", text)


def test_branches_that_differ_only_in_a_rule_are_not_merged(schedule):
    branches = [make_identity(lambda _, g, n=n: n * g) for n in range(6)]
    gradient = jax.grad(lambda x: rx.switch(jnp.arange(6), branches, x).sum())
    assert make_jit(gradient)(jnp.ones(6)).tolist() == list(range(6))


@parametrize_schedules("masked", "tiles")
def test_an_infinite_gradient_does_not_become_nan(schedule):
    def compute_total(w, x):
        return rx.cond(x[:, 0] > 0, lambda x: jnp.sqrt(x @ w), lambda x: x[0], x).sum()

    assert (
        make_jit(jax.grad(compute_total))(jnp.zeros(2), jnp.ones((11, 2))).tolist() == [np.inf] * 2
    )


@pytest.mark.parametrize(("key_impl", "wrap"), [("rbg", jax.jit), ("unsafe_rbg", jax.checkpoint)])
@parametrize_schedules("parallel")
def test_the_backward_pass_draws_what_the_forward_pass_drew(schedule, key_impl, wrap):
    def compute_total(table, x, keys):
        def apply_dropout(n, x, key):
            return wrap(lambda x, key: x * jax.random.bernoulli(key, 0.5, (8,)))(x, key) * table[n]

        rows = rx.cond(x[:, 0] > 0, apply_dropout, lambda n, x, key: x, jnp.arange(30), x, keys)
        return rows.sum(), rows

    keys = jax.random.split(jax.random.key(0, impl=key_impl), 30)
    gradient = make_jit(rx.grad(compute_total, (0, 1), has_aux=True))
    (table_gradient, x_gradient), rows = gradient(jnp.ones((30, 8)), jnp.ones((30, 8)), keys)
    assert len(np.unique(rows, axis=0)) > 20
    assert_array_equal(x_gradient, rows)
    assert_array_equal(table_gradient.to_dense(), rows)


def wrap_in_control_flow(function):
    return wrap_in_loop(jax.checkpoint(lambda x: lax.cond(x > 0, function, jnp.cos, x)))


@pytest.mark.parametrize("wrap", [lambda f: f, wrap_in_control_flow])
def test_no_cache_retains_what_a_branch_closed_over(wrap):
    def run_case():
        big = jnp.ones(4099)
        branch = wrap(jax.jit(lambda x: x * big.sum()))
        rx.grad(lambda x: rx.cond([1, 0], branch, jnp.sin, x).sum())(jnp.ones(2))
        assert rx.cond([1, 1], branch, jnp.sin, jnp.array([2.0, 1.0])).tolist() == [8198, 4099]

    run_case()
    gc.collect()
    assert not [x for x in jax.live_arrays() if x.shape == (4099,)]


def test_the_backward_pass_repeats_no_product_without_checkpoint():
    w, x = [sample_normal(0, 64, 256), sample_normal(1, 256, 64)], sample_normal(2, 128, 64)

    def count_products(wrap):
        def apply_cond(w, x):
            return rx.cond(x[:, 0] > 0, lambda x: jax.nn.gelu(x @ w[0]) @ w[1], jnp.sin, x)

        step = jax.jit(
            jax.value_and_grad(lambda *wx: jnp.square(wrap(apply_cond)(*wx)).sum(), (0, 1))
        )
        with rx.implementation("xla"):
            return step.lower(w, x).compile().as_text().count(" dot(")

    assert (count_products(lambda f: f), count_products(jax.checkpoint)) == (6, 7)


def test_a_branch_with_no_rows(schedule):
    x = jnp.array([1.0, 2.0, 3.0])
    apply_cond = make_jit(lambda a, b: rx.cond(x > 0, lambda x: a * x, lambda x: b * x, x))
    assert apply_cond(2.0, 5.0).tolist() == [2, 4, 6]
    assert jax.grad(lambda *ab: apply_cond(*ab).sum(), (0, 1))(2.0, 5.0) == (6, 0)


def test_an_empty_batch():
    def compute_total(w, x):
        return rx.cond(x[:, 0] > 0, lambda x: x @ w, lambda x: -x @ w, x)

    out, pullback = jax.vjp(compute_total, jnp.ones((4, 2)), jnp.ones((0, 4)))
    assert out.shape == (0, 2)
    assert_array_equal(pullback(out)[0], np.zeros((4, 2)))


def test_integer_boolean_and_key_rows(schedule):
    shared, numbers = jax.random.key(1), jnp.array([5, 6, 7])

    def apply_cond(route, keys, flags):
        branches = [
            lambda key, flag: (jax.random.fold_in(key, 1), ~flag, numbers[flag.astype(int)]),
            lambda key, flag: (shared, flag, jax.random.randint(key, (), 0, 99)),
        ]
        keys, *others = route(jnp.array([0, 1, 1, 0, 0]), branches, keys, flags)
        return jax.random.key_data(keys), others

    operands = jax.random.split(jax.random.key(0), 5), jnp.arange(5) > 1
    assert_same(
        make_jit(functools.partial(apply_cond, rx.switch))(*operands),
        apply_cond(run_reference, *operands),
        0,
    )


def test_an_invalid_index_on_a_device_gives_nan_and_no_gradient(schedule):
    def apply_cond(a, x):
        return rx.switch(jnp.array([1, 2, -1, 0]), [lambda x: (x, 1), lambda x: (a * x, 2)], x)

    out, pullback, integers = jax.vjp(make_jit(apply_cond), 3.0, jnp.ones(4), has_aux=True)
    assert_array_equal(out, [3, np.nan, np.nan, 1])
    assert integers.tolist() == [2, -(2**31), -(2**31), 1]
    a, x = pullback(jnp.ones(4))
    assert (a, x.tolist()) == (1, [3, 0, 0, 1])


def apply_layer(route, w, x):
    return route((x[:, 0] > 0).astype(int), [jnp.sin, lambda x: jnp.tanh(x @ w)], x)


TRANSFORMS = {
    "vmap of rows": lambda f, w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, -x])),
    "vmap of weights": lambda f, w, x: jax.vmap(f, (0, None))(jnp.stack([w, -w]), x),
    "vmap of grad": lambda f, w, x: lax.stop_gradient(
        jax.vmap(jax.grad(lambda *a: f(*a).sum()), (None, 0))(
            *lax.stop_gradient((w, jnp.stack([x, -x])))
        )
    ),
    "scan": lambda f, w, x: lax.scan(lambda x, _: (f(w, x), None), x, length=2)[0],
    "remat": lambda f, w, x: jax.checkpoint(f)(w, x),
    "jit": lambda f, w, x: jax.jit(f)(w, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@parametrize_schedules("tiles")
def test_under_transformations(schedule, name):
    def run_case(route):
        def compute_loss(w, x):
            out = TRANSFORMS[name](functools.partial(apply_layer, route), w, x)
            return jnp.square(out).sum(), out

        return make_jit(rx.grad(compute_loss, (0, 1), has_aux=True))(
            sample_normal(0, 4, 4), sample_normal(1, 11, 4)
        )

    assert_same(run_case(rx.switch), run_case(run_reference))


def test_vmap_over_large_weights_does_not_copy_them_for_each_row():
    w, x = sample_normal(0, 2, 64, 64) / 8, sample_normal(1, 512, 64)

    def run_case(route):
        return jax.jit(jax.grad(lambda w: jax.vmap(lambda w: apply_layer(route, w, x))(w).sum()))

    run_dense = lambda index, fs, x: jnp.where(index[:, None], *(jax.vmap(f)(x) for f in fs[::-1]))  # noqa: E731
    compiled = run_case(rx.switch).lower(w).compile()
    assert_same(compiled(w), run_case(run_dense)(w), 1e-3)
    assert compiled.memory_analysis().temp_size_in_bytes < 512 * w.nbytes / 4


def test_nested_conditionals_run_one_branch(schedule):
    def compute_total(a, x):
        def run_per_row(row):
            return rx.cond(row[1] > 0, lambda y: a * jnp.log(y), lambda y: row[0] * y, row[1])

        def run_per_value(row):
            return rx.cond(row > 0, jnp.sqrt, lambda y: a * jnp.sqrt(-y), row).sum()

        return rx.cond(x[:, 0] > 0, run_per_row, run_per_value, x).sum()

    x = jnp.array([[1.0, np.e], [2.0, -3.0], [-4.0, 16.0], [-1.0, -1.0]])
    value, (a, rows) = make_jit(jax.value_and_grad(compute_total, (0, 1)))(2.0, x)
    assert_allclose([value, a], [2 - 6 + 8 + 4, 1 + 2 + 2], rtol=1e-6)
    assert_allclose(rows, [[0, 2 / np.e], [-3, 2], [-0.5, 0.125], [-1, -1]], rtol=1e-6)


def test_eager_calls_compile_once_and_see_new_weights_and_rules(caplog):
    def compute_gradient(scale, w, pred):
        @jax.custom_vjp
        def scale_gradient(x):
            return x

        scale_gradient.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
        branch = wrap_in_loop(lambda x: scale_gradient(jax.nn.relu(w * x)))
        return jax.grad(lambda x: rx.cond(pred, branch, lambda x: x, x).sum())(jnp.ones(3)).tolist()

    assert compute_gradient(-1, jnp.float32(2), np.array([1, 0, 0])) == [-2, 1, 1]
    with jax.log_compiles():
        assert compute_gradient(-1, jnp.float32(3), np.array([1, 0, 1])) == [-3, 1, -3]
    assert "Compiling" not in caplog.text
    assert compute_gradient(-2, jnp.float32(3), np.array([1, 0, 1])) == [-6, 1, -6]


def test_second_and_forward_derivatives_raise():
    compute_total = lambda a: rx.cond([1, 0], lambda: a**3, lambda: a).sum()  # noqa: E731
    with pytest.raises(NotImplementedError, match="differentiated again"):
        jax.grad(jax.grad(compute_total))(2.0)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(compute_total, (2.0,), (1.0,))


def test_export_with_a_symbolic_batch():
    w, x = sample_normal(0, 4, 4), sample_normal(1, 21, 4)

    def run_case(route):
        return jax.jit(
            jax.grad(
                lambda w, x: apply_layer(
                    lambda i, fs, x: route(i, map(wrap_in_loop, fs), x), w, x
                ).sum()
            )
        )

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), x.dtype)
    exported = jax.export.export(run_case(rx.switch), platforms=("cpu", "cuda", "tpu"))(w, rows)
    assert_same(exported.call(w, x), run_case(lambda i, fs, x: run_reference(i, list(fs), x))(w, x))


def test_a_python_scalar_takes_the_precision_of_the_other_branch():
    result = rx.cond([1, 0], lambda x: 0.5, lambda x: x, jnp.ones(2, jnp.bfloat16))
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [0.5, 1])


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.cond([1, 0], jnp.sum, abs, X), r"shape.*false_fn.*\(3,\).*true_fn.*\(\)"),
        (lambda: rx.cond([1, 0], jnp.int32, abs, X), "dtype.*float32.*true_fn int32"),
        (lambda: rx.cond([1, 0], lambda x: 0, jnp.sum, X), "dtype.*float32.*true_fn int32"),
        (lambda: rx.switch([1, 0], [abs, abs, lambda x: [x]], X), r"structure.*branches\[2\]"),
        (lambda: rx.cond([1, 0, 1], abs, abs, X), r"pred has length 3, but operands\[0\] has 2"),
        (lambda: rx.cond([1, 0], max, max, X, 2.0), r"operands\[1\] is a scalar"),
        (lambda: rx.cond(X > 0, abs, abs, X), r"pred must have shape \[B\] or \[B, 1\]"),
        (lambda: rx.cond(True, abs, abs, X), r"pred must have shape \[B\] or \[B, 1\]"),
        (lambda: rx.cond([1, 0], X, abs, X), "true_fn must be a function"),
        (lambda: rx.cond([1], abs, abs, rx.Ragged([1], [0, 1])), "is a Ragged.*split"),
        (lambda: rx.switch([0, -1], [abs, abs], X), r"index -1 at position 1 is outside \[0, 2\)"),
        (lambda: rx.switch([0.0, 1.0], [abs, abs], X), "index must be integers"),
        (lambda: rx.switch([0, 0], [], X), "at least one branch"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("grad", [jax.grad, rx.grad])
def test_the_gradient_by_a_python_number_that_a_branch_closes_over(grad):
    x = jnp.array([1.0, -2.0, 3.0])
    assert grad(lambda w: rx.cond(x > 0, lambda row: row * w, jnp.abs, x).sum())(1.0) == 4
