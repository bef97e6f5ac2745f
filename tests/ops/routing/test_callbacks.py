import functools
import gc

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback

import rowax as rx
from rowax._src.kernels import Schedule
from rowax._src.routing import recurrence, route
from rowax.testing import assert_close

X = jnp.arange(1.0, 8.0)
WEIGHTS = jnp.array([0.5, 0.25])


def run_cond(fn, weights, x):
    return rx.cond(x > 2, lambda row: fn(row) * weights[0], jnp.cos, x).sum()


def run_experts(fn, weights, x):
    index = jnp.array([0, 1, 1, 0, 1])
    return rx.experts(lambda weight, row: fn(row) * weight, weights, index, x[2:]).sum()


def run_scan(fn, weights, x):
    def run_step(carry, row):
        return fn(row) + carry * weights[0], None

    return rx.sequence_scan(run_step, jnp.ones(3), rx.Ragged(jnp.roll(x, -2), [0, 1, 1, 5]))[
        0
    ].sum()


def wrap_in_loop(fn):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=1)[0]


def wrap_in_cond(fn):
    return lambda x: rx.cond(x > 0, fn, jnp.cos, x)


def wrap_in_custom_vjp(fn):
    function = jax.custom_vjp(fn)
    function.defvjp(lambda x: (function(x), x), lambda x, cotangent: (cotangent * jnp.cos(x),))
    return function


def wrap_in_backward_rule(fn):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: jax.vjp(fn, x)[1](cotangent))
    return function


def make_recorded_sin(rows, callback_type="debug"):
    """Return a `jnp.sin` that also appends its argument to `rows`."""

    def record_row(x):
        rows.append(float(x))
        return x

    def compute_sin(x):
        if callback_type == "debug":
            jax.debug.callback(record_row, x)
            return jnp.sin(x)
        callback = functools.partial(jax.pure_callback, vmap_method="sequential")
        callback = io_callback if callback_type == "io" else callback
        constant = lax.stop_gradient(x)
        return jnp.sin(x) + callback(record_row, jax.typeof(x), constant) - constant

    return compute_sin


@pytest.mark.parametrize(
    ("run", "wrap", "callback_type"),
    [
        *[(run, None, "debug") for run in (run_cond, run_experts, run_scan)],
        *[(run_cond, wrap, "debug") for wrap in (wrap_in_loop, wrap_in_cond, wrap_in_custom_vjp)],
        (run_cond, jax.checkpoint, "debug"),
        (run_cond, lambda fn: wrap_in_cond(wrap_in_backward_rule(fn)), "debug"),
        (run_experts, wrap_in_backward_rule, "debug"),
        (run_scan, lambda fn: wrap_in_cond(wrap_in_custom_vjp(fn)), "debug"),
        *[
            (run, None, callback_type)
            for run in (run_cond, run_scan)
            for callback_type in ("io", "pure")
        ],
    ],
)
def test_a_callback_sees_each_row_once_under_a_gradient(run, wrap, callback_type):
    rows = []
    fn = (wrap or (lambda fn: fn))(make_recorded_sin(rows, callback_type))
    actual = jax.jit(rx.value_and_grad(functools.partial(run, fn), (0, 1)))(WEIGHTS, X)
    assert_close(actual, compute_expected(run))
    jax.effects_barrier()
    assert sorted(rows) == [3, 4, 5, 6, 7]


@functools.cache
def compute_expected(run):
    return jax.jit(jax.value_and_grad(functools.partial(run, jnp.sin), (0, 1)))(WEIGHTS, X)


@pytest.mark.parametrize("run", [run_cond, run_experts, run_scan])
def test_a_callback_runs_on_the_accelerator_schedule_and_with_unused_results(run, monkeypatch):
    for kernel in (route.route, recurrence.scan):
        reference = functools.partial(kernel.reference, Schedule.ONE_PASS)
        monkeypatch.setattr(kernel, "reference", lambda _, *x, f=reference, **y: f(*x, **y))
    rows = []
    jax.jit(lambda x: [run(make_recorded_sin(rows), WEIGHTS, x)].clear())(X)
    jax.effects_barrier()
    assert sorted(rows) == [3, 4, 5, 6, 7]


def test_a_branch_without_results_prints(capsys):
    rx.cond(X > 5, lambda x: jax.debug.print("{}", x), lambda x: None, X)
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.split()) == ["6.0", "7.0"]


@pytest.mark.parametrize(
    ("run", "fn", "message"),
    [
        (run_cond, wrap_in_loop(make_recorded_sin([], "io")), "io_callback at .* a second time"),
        (run_scan, wrap_in_backward_rule(make_recorded_sin([])), "twice for each row"),
        (run_cond, lambda x: jax.debug.print("{}", x, ordered=True) or x, "ordered=True"),
    ],
)
def test_a_callback_that_cannot_run_once_for_each_row_raises(run, fn, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        jax.grad(functools.partial(run, fn, WEIGHTS))(X)


def close_over_in_backward_rule(array):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * array.mean(),))
    return function


def close_over_in_primal(array):
    function = jax.custom_vjp(lambda x: x * array.mean())
    function.defvjp(lambda x: (function(x), array.mean()), lambda mean, y: (y * mean,))
    return function


def close_over_in_jvp_rule(array):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda x, tangents: (function(*x), tangents[0] * jax.jit(array.mean)()))
    return function


@pytest.mark.parametrize(
    ("run", "make_function"),
    [
        (run_cond, close_over_in_backward_rule),
        (run_cond, lambda array: wrap_in_loop(close_over_in_jvp_rule(array))),
        (run_cond, lambda array: lambda x: jax.nn.relu(x * array.mean())),
        (run_experts, close_over_in_primal),
        (run_scan, close_over_in_backward_rule),
    ],
)
def test_no_cache_retains_what_a_custom_rule_closes_over(run, make_function):
    expected = jax.grad(functools.partial(run, lambda x: x, WEIGHTS))(X)[2:]
    for scale in (2.0, 3.0, 4.0):
        fn = make_function(jnp.full(4111, scale))
        assert_close(jax.grad(functools.partial(run, fn, WEIGHTS))(X)[2:], scale * expected)
    del fn
    gc.collect()
    assert sum(x.shape == (4111,) for x in jax.live_arrays()) == 0
