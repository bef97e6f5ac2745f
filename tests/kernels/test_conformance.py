"""Every kernel on every implementation, against NumPy in float64.

Test ids are `<implementation>-<kernel>-<variant>`. For example, `-k "numba-pool-"` selects one
kernel on one back end. Operands and oracles are in `cases/`, and back ends in `implementations.py`.
"""

import dataclasses
import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import ad
from kernels import implementations
from kernels.cases.registry import BASE, DTYPES, INVALID_IDS, OVERFLOWING, VARIANTS, build_case
from kernels.implementations import list_implementations, use_implementation

from rowax._src import kernels
from rowax._src.kernels.kernel import KERNELS

pytestmark = pytest.mark.default_flags

for module in ["routing.route", "routing.recurrence"] + [
    f"kernels.{path.parent.name}.base" for path in Path(kernels.__file__).parent.glob("*/base.py")
]:
    importlib.import_module(f"rowax._src.{module}")

# VJP kernels run in the gradient tests of their forward kernels.
BACKWARD_NAMES = {"route": "route_back", "scan": "scan_back"} | {
    name: kernel.backward.name for name, kernel in KERNELS.items() if kernel.backward
}
_EXECUTABLES = {}


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def to_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float64) if is_float(x) else x, tree)


def get_shapes(tree):
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def get_function(name, case):
    return case.function or functools.partial(KERNELS[name], **case.options)


def run_oracle(case, operands):
    with np.errstate(all="ignore"):
        return jax.tree.leaves(case.oracle(*to_float64(operands)))


def run_function(implementation, variant, expected_kernels, function, arguments, cache_key=None):
    """Run `function`, and check that each kernel in it used `implementation` if it has one.

    Calls with one `cache_key` and equal argument types share an executable.
    """
    key = implementation, cache_key or object(), str(jax.tree.map(jax.typeof, arguments))
    with use_implementation(implementation):
        if key not in _EXECUTABLES:
            with kernels.record_choices() as choices:
                lowered = jax.jit(lambda *x: function(*x)).lower(*arguments)
                _EXECUTABLES[key] = lowered.compile(), choices
        executable, choices = _EXECUTABLES[key]
        results = jax.device_get(executable(*arguments))
    if not variant.name.startswith("zero_"):  # JAX may omit a call whose results are empty.
        assert {choice.kernel for choice in choices} >= set(expected_kernels)
    for choice in choices:
        if implementation in implementations.SCHEDULES:
            assert choice.backend == "xla"
        elif choice.backend != implementation:
            assert not implementations.has_implementation(
                KERNELS[choice.kernel], implementation
            ) or implementations.is_fallback_allowed(implementation, variant.name, choice), choice
    return results


def assert_matches(actual, expected, case, variant):
    """Compare the unmasked values of `expected`. Sums may err in proportion to the largest one."""
    for index, (result, target) in enumerate(zip(jax.tree.leaves(actual), expected, strict=True)):
        assert result.shape == np.shape(target), f"result {index}"
        specified = ~np.ma.getmaskarray(target)
        result, target = np.asarray(result)[specified], np.ma.getdata(target)[specified]
        rtol = atol = 0
        if is_float(result):
            rtol = float(jnp.finfo(result.dtype).eps)
            error = 1e-12 if variant.dtype == "float64" else 1e-5
            if case.rounds_intermediates:
                error = max(error, 2 * float(jnp.finfo(variant.dtype).eps))
            atol = error * np.abs(target[np.isfinite(target)]).max(initial=1)
        np.testing.assert_allclose(
            np.float64(result), target, rtol, atol, err_msg=f"result {index}"
        )


@pytest.fixture(autouse=True)
def _enable_x64(request):
    variant = getattr(request.node, "callspec", None) and request.node.callspec.params["variant"]
    with jax.enable_x64(bool(variant) and variant.dtype == "float64"):
        yield


def parametrize_kernels(get_variants):
    parameters = [
        pytest.param(implementation, name, variant, id=f"{implementation}-{name}-{variant.name}")
        for name in VARIANTS
        for variant in get_variants(name)
        for implementation in list_implementations(KERNELS[name])
    ]
    return pytest.mark.parametrize(("implementation", "name", "variant"), parameters)


def test_every_kernel_has_a_case():
    names = {name for name, x in KERNELS.items() if x.reference.__module__.startswith("rowax.")}
    assert names == {*VARIANTS, *BACKWARD_NAMES.values()}


@parametrize_kernels(VARIANTS.get)
def test_values(implementation, name, variant):
    case = build_case(name, variant)
    function, key = get_function(name, case), (name, *case.options.items())
    results = run_function(implementation, variant, [name], function, case.operands, key)
    if case.function:
        assert results.dtype == variant.dtype
    else:
        result_types = KERNELS[name].get_result_types(*case.operands, **case.options)
        assert get_shapes(results) == get_shapes(result_types)
    assert_matches(case.normalize(results), run_oracle(case, case.operands), case, variant)


def split_operands(case):
    """Return the differentiable operands, and a function that merges such values with the rest."""
    pairs, structure = jax.tree.flatten_with_path(case.operands)
    flags = [is_float(x) and path[0].idx not in case.constants for path, x in pairs]

    def merge_operands(floats, operands):
        floats, leaves = iter(floats), zip(flags, jax.tree.leaves(operands), strict=True)
        return structure.unflatten(next(floats) if flag else x for flag, x in leaves)

    return [x for flag, (_, x) in zip(flags, pairs, strict=True) if flag], merge_operands


def compute_gradients(implementation, name, variant, case, cotangent):
    floats, merge_operands = split_operands(case)

    def run_vjp(floats, operands, cotangent):
        def compute_first_result(floats):
            return jax.tree.leaves(get_function(name, case)(*merge_operands(floats, operands)))[0]

        result, pullback = jax.vjp(compute_first_result, floats)
        return pullback(cotangent.astype(result.dtype))[0]

    expected_kernels = [BACKWARD_NAMES[name]] if name in BACKWARD_NAMES else []
    arguments, key = (floats, case.operands, cotangent), ("vjp", name, *case.options.items())
    return run_function(implementation, variant, expected_kernels, run_vjp, arguments, key)


@functools.cache
def get_expected_gradients(name, variant):
    """Return a cotangent, and the reference's float64 gradients, checked by finite differences."""
    case, rng = build_case(name, variant), np.random.default_rng(1)
    case = case._replace(operands=to_float64(case.operands))
    if "dtype" in case.options:
        case = case._replace(options=case.options | {"dtype": np.dtype("float64")})
    result = run_oracle(case, case.operands)[0]
    cotangent = np.asarray(rng.normal(size=result.shape)).astype(jnp.dtype(variant.dtype))
    with jax.enable_x64(True):
        gradients = compute_gradients("one_pass", name, variant, case, to_float64(cotangent))
    floats, merge_operands = split_operands(case)
    for index, gradient in enumerate(gradients if np.isfinite(result).all() else []):
        direction, losses = rng.normal(size=gradient.shape), []
        for step in (1e-6, -1e-6):
            perturbed = [*floats[:index], floats[index] + step * direction, *floats[index + 1 :]]
            outputs = run_oracle(case, merge_operands(perturbed, case.operands))[0]
            losses.append(np.sum(np.asarray(outputs) * to_float64(cotangent)))
        slope = (losses[0] - losses[1]) / 2e-6
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-5), index
    return cotangent, gradients


def list_gradient_variants(name):
    kernel = KERNELS[name]
    if kernel.backward:
        return VARIANTS[name]
    is_differentiable = kernel.primitive in ad.primitive_jvps or name in BACKWARD_NAMES
    return [BASE] if is_differentiable and name != "zero_after" else []


@parametrize_kernels(list_gradient_variants)
def test_gradients(implementation, name, variant):
    case, (cotangent, expected) = build_case(name, variant), get_expected_gradients(name, variant)
    gradients = compute_gradients(implementation, name, variant, case, cotangent)
    assert get_shapes(gradients) == get_shapes(split_operands(case)[0])
    assert_matches(gradients, expected, case, variant)


def list_vmap_variants(name):
    if name == "top_k":  # Its rule applies only without excluded ids.
        return [dataclasses.replace(DTYPES[1], name="shared_table", dtype="float32")]
    if name in ("take", "pool", "pool_max", "dots"):
        return [BASE, dataclasses.replace(BASE, name="shared_table")]
    return [BASE] if KERNELS[name]._vmap_rule else []


@parametrize_kernels(list_vmap_variants)
def test_vmap(implementation, name, variant):
    """The examples are valid, have overflowing offsets, have invalid ids, and are valid."""
    names = [variant.name, OVERFLOWING.name, INVALID_IDS.name, variant.name]
    cases = [
        build_case(name, dataclasses.replace(variant, name=x), seed) for seed, x in enumerate(names)
    ]
    case, axes = cases[0], [0] * len(cases[0].operands)
    if variant.name == "shared_table":
        axes = [None, None, 0, None, None] if name == "top_k" else [None, *axes[1:]]
    examples = [
        [x if axis == 0 else y for x, y, axis in zip(z.operands, case.operands, axes, strict=True)]
        for z in cases
    ]
    stacked = jax.tree.map(lambda *x: np.stack(x), *examples)
    operands = [
        x if axis == 0 else y for x, y, axis in zip(stacked, examples[0], axes, strict=True)
    ]
    function = jax.vmap(get_function(name, case), axes)
    results = run_function(implementation, variant, [], function, operands)
    for index, example in enumerate(examples):
        actual = case.normalize(jax.tree.map(lambda x, index=index: x[index], results))
        assert_matches(actual, run_oracle(case, example), case, variant)
