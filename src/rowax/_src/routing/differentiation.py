"""Registers the gradients and effects of the kernels that run branches.

The gradient is a rule of the primitive, not a `custom_vjp` around it, so that `vmap` folds the
batch first. A nested conditional then adds up weight gradients once, and not for each outer row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jaxtyping import Array

from rowax._src.contexts import implementation
from rowax._src.kernels.kernel import Call, Kernel
from rowax._src.routing.branches import Branch


def perturb_branch(branch: Branch, perturbed: Sequence[bool | None]) -> Branch:
    """Return `branch`, differentiated with respect to the kernel inputs that are `perturbed`."""
    if branch.perturbed:
        _reject_second_derivative()
    indices = tuple(n for n, position in enumerate(branch.positions) if perturbed[position])
    return _validate_branch(dataclasses.replace(branch, perturbed=indices))


@functools.lru_cache(maxsize=256)
def _validate_branch(branch: Branch) -> Branch:
    """Validate `branch` and return its cached equal, whose backward pass is already traced."""
    branch.reject_collectives()
    branch.reject_repeated_io_callbacks()
    return branch


def def_vjp(forward_kernel: Kernel, backward_kernel: Kernel, rule: Callable[..., Any]) -> None:
    """Set a kernel's gradient, which cannot be differentiated again.

    `rule(perturbed, **options)` gets the operands' tree with a boolean for each. It returns
    `forward`, from the operands to the result leaves and the residuals, and `backward`, from the
    residuals and the non-zero cotangents by index to the operands' tree of gradients.
    """

    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
        perturbed = {n: x for n, x in enumerate(tangents) if type(x) is not ad.Zero}
        flags = call.unflatten(n in perturbed for n in range(len(primals)))
        forward, backward = call.apply(rule, flags)

        def run_forward(leaves: list[Any]) -> Any:
            with implementation(call.implementation):
                return forward(*call.unflatten(x.value for x in leaves))

        def run_backward(residuals: Any, cotangents: list[Any]) -> tuple[list[Array | None]]:
            nonzero = {
                n: x
                for n, x in enumerate(cotangents)
                if not isinstance(x, SymbolicZero) and jnp.issubdtype(x.dtype, jnp.inexact)
            }
            residuals = jax.tree.map(jnp.asarray, residuals)  # One may be a Python number.
            with implementation(call.implementation):
                return (call.operands.flatten_up_to(backward(residuals, nonzero)),)

        run = jax.custom_vjp(lambda leaves: forward_kernel.primitive.bind(*leaves, call=call))
        run.defvjp(run_forward, run_backward, symbolic_zeros=True)
        run_perturbed = lambda values: run([values.get(n, x) for n, x in enumerate(primals)])  # noqa: E731
        return jax.jvp(run_perturbed, [{n: primals[n] for n in perturbed}], [perturbed])

    ad.primitive_jvps[forward_kernel.primitive] = compute_jvp
    backward_kernel.def_jvp(_reject_second_derivative)


def declare_effects(target: Kernel, get_effects: Callable[..., set[Any]]) -> None:
    """Give a kernel the effects `get_effects(**options)`, so that its callbacks are not dropped."""
    infer_types = target.primitive.abstract_eval

    def infer_types_and_effects(*avals: Any, call: Call) -> Any:
        return infer_types(*avals, call=call)[0], frozenset(call.apply(get_effects))

    target.primitive.def_effectful_abstract_eval(infer_types_and_effects)


def _reject_second_derivative(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "The gradient of rowax.cond, switch, experts or sequence_scan cannot be differentiated "
        "again. For second derivatives use jax.vmap of lax.switch or lax.scan."
    )
