"""A per-row function as a jaxpr, and its analysis: roles, costs and the activations to save."""

import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.interpreters import partial_eval
from jax.sharding import AbstractMesh

from rowax._src import compat, jaxprs
from rowax._src.jaxprs import is_inexact
from rowax._src.kernels import get_explicit_mesh
from rowax._src.routing import callbacks
from rowax._src.routing.callbacks import CALLBACK_PRIMITIVES, find_callbacks

# The pure primitives, with their cost per value in additions. They terminate on any input and
# have no effects, so running them on padding slots is unobservable.
_FREE = """checkpoint closed_call custom_jvp_call custom_vjp_call iota jit name pvary remat2 slice
    split stop_gradient transpose"""
_CHEAP = """argmax argmin concatenate dot_general dynamic_slice dynamic_update_slice pad reduce_and
    reduce_max reduce_min reduce_or reduce_sum rev stack unstack"""
_WORK = jaxprs.ELEMENTWISE | dict.fromkeys(_CHEAP.split(), 1)
_WORK |= dict.fromkeys([*_FREE.split(), *jaxprs.RESHAPES, *jaxprs.CASTS], 0)
_OTHER_WORK = 16
_MULTIPLICATIONS_PER_ADDITION = 4
_PRODUCTS = ("dot_general", "conv_general_dilated")
# The equations, with the linearity of their operands, that scale or mask a cotangent.
_LINEAR_FORMS = {
    ("mul", "linear", "fixed"),
    ("mul", "fixed", "linear"),
    ("div", "linear", "fixed"),
    ("select_n", "fixed", "linear", "zero"),
    ("select_n", "fixed", "zero", "linear"),
}
_LOOKUPS = ("gather", "dynamic_slice", "rowax_")


class Role(enum.Enum):
    """How a variable relates to the batch. `SHARED` and `STACKED` variables are called weights."""

    ROW = "one value per row"
    SHARED = "one value for all rows"
    STACKED = "one value per expert, stacked along the leading axis"


class Use(enum.Enum):
    """How an equation combines rows and weights."""

    WEIGHTS = "it reads no row"
    ROWWISE = "any weights are small enough to be copied for each row"
    PRODUCT = "it multiplies the row by a matrix of weights"
    OPAQUE = "in some other way, as a lookup, a convolution or a loop does"


class Cost(NamedTuple):
    """An estimate for one row.

    Attributes:
        work: in units of one addition.
        copied: the values that routing copies in and out.
        max_width: the values in the largest intermediate.
        max_weights: the values in the largest matrix that the row is multiplied by.
    """

    work: float
    copied: int
    max_width: int
    max_weights: int


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """A function of one row, with its closure converted to inputs. Equal ones share compiled code.

    Attributes:
        jaxpr: the function.
        positions: the position of each input among the kernel's inputs.
        roles: the role of each input.
        expert_count: the length of the stacked inputs, and the number of index values served.
        expert_axes: the Explicit mesh axes over which the stacked inputs are split, if any.
        perturbed: the indices of the inputs that are being differentiated.
    """

    jaxpr: Jaxpr
    positions: tuple[int, ...]
    roles: tuple[Role, ...]
    expert_count: int = 1
    expert_axes: str | tuple[str, ...] | None = None
    perturbed: tuple[int, ...] = ()

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        """Equal for branches that compute the same function, and gradient, of their inputs."""
        rules = tuple(
            jaxprs.compute_fingerprint(_trace_backward_pass(equation, active))
            for equation in self.jaxpr.eqns
            if any(active := list(map(self.is_active, equation.invars)))
            and contains_primitive(equation, "custom_")
        )
        return jaxprs.compute_fingerprint(self.jaxpr), self.roles, self.perturbed, rules

    @functools.cached_property
    def _key(self) -> frozenset[Hashable]:
        """Unlike a tuple, a frozen set caches its hash."""
        return frozenset([(self.fingerprint, self.positions, self.expert_count, self.expert_axes)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Branch) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Branch(positions={self.positions}, expert_count={self.expert_count})"

    @property
    def mesh(self) -> AbstractMesh | None:
        return get_explicit_mesh(*(x.aval for x in (*self.jaxpr.invars, *self.jaxpr.outvars)))

    def get_role(self, variable: Var | Literal) -> Role:
        return Role.SHARED if isinstance(variable, Literal) else self._classification[0][variable]

    def get_use(self, equation: JaxprEqn) -> Use:
        return self._classification[1][equation]

    def is_active(self, variable: Var | Literal) -> bool:
        """Whether the gradient passes through this variable."""
        return isinstance(variable, Var) and variable in self._active

    @functools.cached_property
    def _active(self) -> set[Var]:
        active = {self.jaxpr.invars[index] for index in self.perturbed}
        for equation in self.jaxpr.eqns:
            reached = not active.isdisjoint(_get_variables(equation.invars))
            if reached and equation.primitive.name != "stop_gradient":
                active.update(filter(is_inexact, equation.outvars))
        return active

    @functools.cached_property
    def _classification(self) -> tuple[dict[Var, Role], dict[JaxprEqn, Use]]:
        roles, uses = dict(zip(self.jaxpr.invars, self.roles, strict=True)), {}
        for equation in self.jaxpr.eqns:
            operands = {x: roles[x] for x in _get_variables(equation.invars)}
            active = [self.is_active(x) for x in equation.invars]
            if Role.ROW in operands.values():
                role, uses[equation] = Role.ROW, _classify_equation(equation, operands)
            elif any(active) and has_custom_vjp(equation) and not _is_linear(equation, active):
                # A nonlinear rule must run on each row's cotangent, not on their sum.
                role, uses[equation] = Role.ROW, Use.ROWWISE
            else:
                role = Role.STACKED if Role.STACKED in operands.values() else Role.SHARED
                uses[equation] = Use.WEIGHTS
            roles.update(dict.fromkeys(equation.outvars, role))
        return roles, uses

    def _get_equations(self, *uses: Use) -> list[JaxprEqn]:
        return [x for x in self.jaxpr.eqns if self.get_use(x) in uses]

    @functools.cached_property
    def bias_products(self) -> dict[JaxprEqn, JaxprEqn]:
        """Map each addition of a bias to the product of which it is the only consumer."""
        operands = (x for equation in self.jaxpr.eqns for x in equation.invars)
        uses = collections.Counter(_get_variables((*operands, *self.jaxpr.outvars)))
        products = {x.outvars[0]: x for x in self._get_equations(Use.PRODUCT)}
        additions = {}
        for equation in self._get_equations(Use.ROWWISE):
            if equation.primitive.name == "add" and len(_get_variables(equation.invars)) == 2:
                term, bias = equation.invars
                if uses[term] == 1 and term in products and self._is_bias(bias, products[term]):
                    additions[equation] = products[term]
        return additions

    def _is_bias(self, bias: Var, product: JaxprEqn) -> bool:
        """Return whether `bias` has the role of `product`'s matrix, and one value per column."""
        side = int(self.get_role(product.invars[0]) is Role.ROW)
        weights, summed = product.invars[side], product.params["dimension_numbers"][0][side]
        columns = [size for axis, size in enumerate(weights.aval.shape) if axis not in summed]
        ones = [1] * (product.outvars[0].aval.ndim - len(columns))
        shape = (*ones, *columns) if side else (*columns, *ones)
        return self.get_role(bias) is self.get_role(weights) and bias.aval.shape == shape

    @property
    def _passes(self) -> list[jaxprs.AnyJaxpr]:
        return [self.jaxpr, self._gradient] if self.perturbed else [self.jaxpr]

    @functools.cached_property
    def is_pure(self) -> bool:
        """Whether padding slots may contain any value, forward and backward."""
        names = {x.primitive.name for y in self._passes for x in jaxprs.iterate_equations(y)}
        return names <= _WORK.keys() and not self._get_equations(Use.OPAQUE)

    @functools.cached_property
    def has_callbacks(self) -> bool:
        """Whether the host could observe a padding slot, forward or backward."""
        has_effects = any(map(callbacks.get_callback_effects, self._passes))
        return has_effects or any(find_callbacks(x, CALLBACK_PRIMITIVES) for x in self._passes)

    @functools.cached_property
    def muted(self) -> "Branch":
        """The branch as the backward pass recomputes it, without its debug callbacks."""
        jaxpr = callbacks.mute_debug_callbacks(self.jaxpr, self.jaxpr)
        return self if jaxpr is self.jaxpr else dataclasses.replace(self, jaxpr=jaxpr)

    @functools.cached_property
    def forward_effects(self) -> set[Any]:
        return callbacks.get_callback_effects(self.jaxpr)

    @functools.cached_property
    def backward_effects(self) -> set[Any]:
        return callbacks.get_callback_effects(self.muted._gradient) if self.perturbed else set()

    @property
    def can_mix_experts(self) -> bool:
        """Whether the rows of a tile may belong to different experts, at little cost."""
        operands = [x for equation in self._get_equations(Use.OPAQUE) for x in equation.invars]
        stacked = [x for x in operands if self.get_role(x) is Role.STACKED]
        return all(x.aval.size <= self.cost.max_width for x in stacked)

    def has_lookup(self, role: Role) -> bool:
        """Return whether the branch may read rows of a table with this `role`."""
        return any(
            contains_primitive(equation, *_LOOKUPS)
            for equation in self.jaxpr.eqns
            if role in map(self.get_role, filter(is_inexact, _get_variables(equation.invars)))
        )

    @property
    def multiplies_gradients(self) -> bool:
        """Whether weights with no rows could get NaN, as zero times infinity."""
        return any(
            _WORK.get(inner.primitive.name) != 0
            for equation in self._get_equations(Use.WEIGHTS, Use.OPAQUE)
            if any(map(self.is_active, equation.outvars))
            for inner in jaxprs.iterate_nested(equation)
        )

    def find_contributing_inputs(self, results: Collection[int]) -> list[int]:
        """Return the perturbed inputs on which `results` depend. Other gradients are zero."""
        reached = {x for n in results if self.is_active(x := self.jaxpr.outvars[n])}
        for equation in reversed(self.jaxpr.eqns):
            if not reached.isdisjoint(equation.outvars):
                reached.update(filter(self.is_active, equation.invars))
        return [index for index in self.perturbed if self.jaxpr.invars[index] in reached]

    @functools.cached_property
    def cost(self) -> Cost:
        per_row = [role is Role.ROW for role in self.roles]
        rows = itertools.compress(self.jaxpr.invars, per_row)
        sizes = [x.aval.size for x in (*rows, *self.jaxpr.outvars)]
        work, max_width, weights = 0.0, max([1, *sizes]), 0
        for outer in self._get_equations(Use.ROWWISE, Use.PRODUCT, Use.OPAQUE):
            is_row = [self.get_role(x) is Role.ROW for x in outer.invars]
            for equation in _iterate_row_equations(outer, is_row):
                name, operands = equation.primitive.name, [x.aval.size for x in equation.invars]
                size = max([1, *(x.aval.size for x in equation.outvars)])
                max_width = max(max_width, size)
                if name in _PRODUCTS:
                    weights = max(weights, *operands)
                    work += math.sqrt(size * math.prod(operands)) / _MULTIPLICATIONS_PER_ADDITION
                else:
                    values = operands[0] if name.startswith(("reduce", "arg")) else size
                    work += values * _WORK.get(name, _OTHER_WORK)
        return Cost(work, sum(sizes), max_width, weights)

    @functools.cached_property
    def saved(self) -> list[Var]:
        """The activations that the backward pass reads. It recomputes the cheap ones."""
        if not self.perturbed:
            return []
        gradient = self._gradient.jaxpr
        operands = (x for equation in gradient.eqns for x in equation.invars)
        read = set(_get_variables((*operands, *gradient.outvars)))
        inputs = gradient.invars[len(gradient.invars) - len(self._expensive) :]
        # An equation whose results are all saved does not run again.
        equations = [x for x in self.jaxpr.eqns if contains_primitive(x, "io_callback")]
        io_results = {x for equation in equations for x in equation.outvars}
        pairs = zip(self._expensive, inputs, strict=True)
        return [x for x, y in pairs if y in read or x in io_results]

    @functools.cached_property
    def _expensive(self) -> list[Var]:
        """The results of products and of impure equations, and sums of those."""
        expensive: dict[Var, None] = {}
        derived: set[Var] = set()
        for equation in self._get_equations(Use.ROWWISE, Use.PRODUCT, Use.OPAQUE):
            terms = sum(x in derived for x in _get_variables(equation.invars))
            adds = equation.primitive.name == "add"
            slow = contains_primitive(equation, *_PRODUCTS) or not _is_pure(equation)
            if slow or (adds and terms):
                derived.update(equation.outvars)
            if slow or (adds and terms == 2) or equation in self.bias_products:
                expensive |= {x: None for x in equation.outvars if not _is_key(x.aval)}
        return list(expensive)

    @functools.cached_property
    def _gradient(self) -> ClosedJaxpr:
        """The backward pass of one row. Its last inputs are the expensive activations."""
        active = [n for n, x in enumerate(self.jaxpr.outvars) if self.is_active(x)]

        def compute_gradient(
            inputs: list[Array], cotangents: list[Array], expensive: list[Array]
        ) -> Any:
            cached = dict(zip(self._expensive, expensive, strict=True))

            def run_primal(perturbed: dict[int, Array]) -> list[Array]:
                operands = [perturbed.get(n, x) for n, x in enumerate(inputs)]
                results = self.evaluate_jaxpr(operands, jaxprs.bind_equation, cached)
                return [results[n] for n in active]

            return jax.vjp(run_primal, {n: inputs[n] for n in self.perturbed})[1](cotangents)

        results = [self.jaxpr.outvars[n] for n in active]
        variables = self.jaxpr.invars, results, self._expensive
        types = ([x.aval for x in group] for group in variables)
        body, constants = compat.unwrap_jaxpr(jax.make_jaxpr(compute_gradient)(*types))
        body, _ = partial_eval.dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)
        return ClosedJaxpr(body, constants)

    def evaluate_jaxpr(
        self,
        inputs: Sequence[Array],
        apply: Callable[[JaxprEqn, list[Array]], list[Array]],
        cached: dict[Var, Array] | None = None,
    ) -> list[Array]:
        """Evaluate the jaxpr on `inputs`, with `apply(equation, operands)` for each equation.

        In a backward pass, the saved activations in `cached` replace the values that `apply`
        returns but keep their derivatives, so XLA eliminates the recomputation.
        """

        def run_equation(equation: JaxprEqn, operands: list[Array]) -> list[Array]:
            outputs = equation.outvars
            if cached is None:
                return apply(equation, operands)
            if all(x in cached and not self.is_active(x) for x in outputs):
                return [cached[x] for x in outputs]  # Callbacks, too, do not run again.
            pairs = zip(outputs, apply(equation, operands), strict=True)
            return [_replace_value(y, cached[x]) if x in cached else y for x, y in pairs]

        return jaxprs.interpret_jaxpr(self.jaxpr, inputs, lambda constant: constant, run_equation)

    def reject_repeated_io_callbacks(self) -> None:
        if not self.perturbed:
            return
        forward, backward = (callbacks.find_source_lines(x, ["io_callback"]) for x in self._passes)
        if repeated := forward & backward:
            raise NotImplementedError(
                f"The backward pass would run the io_callback at {min(repeated)} a second time. "
                "Call it on a value of the row, outside the branch's loops, nested conditionals "
                "and custom rules, or use jax.debug.callback."
            )

    def reject_collectives(self) -> None:
        """Raise if a tile would communicate: devices run different numbers of tiles."""
        equations = self._gradient.jaxpr.eqns if self.perturbed else []
        if any(contains_primitive(x, "psum_invariant") for x in equations):
            raise TypeError(
                "Under shard_map, a branch closes over both values that vary across devices and "
                "weights that do not. Pass the former as operands, or make the weights vary first, "
                "with jax.lax.pcast(weights, axis_name, to='varying')."
            )


@jax.custom_jvp
def _replace_value(computed: Array, value: Array) -> Array:
    return value


_replace_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def contains_primitive(equation: JaxprEqn, *prefixes: str) -> bool:
    """Return whether `equation` is, or calls, a primitive whose name has one of `prefixes`."""
    return any(x.primitive.name.startswith(prefixes) for x in jaxprs.iterate_nested(equation))


def has_custom_vjp(equation: JaxprEqn) -> bool:
    """Return whether `equation` has a custom VJP, which may map a zero cotangent to non-zero."""
    return contains_primitive(equation, "custom_vjp_call")


def has_batched_rng(equation: JaxprEqn) -> bool:
    """Return whether `vmap` changes a row's random numbers, as it does with `rbg` keys."""
    inner = list(jaxprs.iterate_nested(equation))
    keys = [x.aval for e in inner if e.primitive.name.startswith("random_") for x in e.invars]
    is_batched = any(_is_key(x) and x.dtype.name != "key<fry>" for x in keys)
    return is_batched or contains_primitive(equation, "rng_bit_generator")


def _is_key(aval: ShapedArray) -> bool:
    return jnp.issubdtype(aval.dtype, jax.dtypes.extended)


def _get_variables(operands: Iterable[Var | Literal]) -> list[Var]:
    return [x for x in operands if isinstance(x, Var)]


def _is_pure(equation: JaxprEqn) -> bool:
    return all(x.primitive.name in _WORK for x in jaxprs.iterate_nested(equation))


def _classify_equation(equation: JaxprEqn, roles: dict[Var, Role]) -> Use:
    """Classify an equation that reads a row."""
    rows = [x for x, role in roles.items() if role is Role.ROW]
    weights = [x for x, role in roles.items() if x not in rows]
    weights = [x for x in weights if is_inexact(x) or roles[x] is Role.STACKED]
    if weights and equation.primitive.name == "dot_general":
        floats = all(map(jaxprs.is_floating, equation.invars))
        if floats and not any(equation.params["dimension_numbers"][1]):
            return Use.PRODUCT
    max_width = max(x.aval.size for x in (*rows, *equation.outvars))
    small = all(x.aval.size <= max_width for x in weights)
    copied = small and _is_pure(equation) and not contains_primitive(equation, *_LOOKUPS)
    return Use.ROWWISE if copied or not weights else Use.OPAQUE


def _iterate_row_equations(equation: JaxprEqn, per_row: Sequence[bool]) -> Iterator[JaxprEqn]:
    """Yield `equation` and its nested equations that depend on the row. Others run once a tile."""
    yield equation
    for body, _ in map(compat.unwrap_jaxpr, jaxprs_in_params(equation.params)):
        # The operands of a call, loop or conditional end with those of its body.
        rows = set(itertools.compress(body.invars[::-1], per_row[::-1]))
        for inner in body.eqns:
            flags = [isinstance(x, Var) and x in rows for x in inner.invars]
            if any(flags):
                rows.update(inner.outvars)
                yield from _iterate_row_equations(inner, flags)


def _trace_backward_pass(equation: JaxprEqn, active: Sequence[bool]) -> ClosedJaxpr:
    """Trace the function from inexact cotangents and operands to the `active` ones' gradients."""

    def run_pullback(cotangents: list[Array], operands: list[Array]) -> Any:
        indices = itertools.compress(itertools.count(), active)
        return jaxprs.linearize_equation(equation, operands, indices)[1](cotangents)

    cotangents = [x.aval for x in equation.outvars if is_inexact(x)]
    with jaxprs.use_equation_context(equation):
        return jax.make_jaxpr(run_pullback)(cotangents, [x.aval for x in equation.invars])


def _is_linear(equation: JaxprEqn, active: Sequence[bool]) -> bool:
    """Return whether the equation's backward pass is provably linear in its cotangents."""

    def run_equation(inner: JaxprEqn, linearities: list[str]) -> list[str]:
        name, linearity = inner.primitive.name, "nonlinear"
        if name == "jit":
            return classify_results(compat.get_call_body(inner), linearities)
        if name in ("broadcast_in_dim", "convert_element_type", "neg", "reshape", "transpose"):
            if is_inexact(inner.outvars[0]) or linearities[0] != "linear":
                linearity = linearities[0]
        elif set(linearities) <= {"fixed", "zero"}:
            linearity = "fixed"
        elif (name, *linearities) in _LINEAR_FORMS:
            linearity = "linear"
        return [linearity] * len(inner.outvars)

    def classify_constant(value: Any) -> str:
        return "zero" if not isinstance(value, Array) and not np.any(value) else "fixed"

    def classify_results(jaxpr: jaxprs.AnyJaxpr, inputs: list[str]) -> list[str]:
        return jaxprs.interpret_jaxpr(jaxpr, inputs, classify_constant, run_equation)

    inputs = ["linear"] * sum(map(is_inexact, equation.outvars)) + ["fixed"] * len(equation.invars)
    results = classify_results(_trace_backward_pass(equation, active), inputs)
    return set(results) <= {"linear", "zero"}
