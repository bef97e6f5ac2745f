"""`Kernel`: a JAX primitive whose implementation is selected when it is lowered."""

import dataclasses
import functools
import operator
import secrets
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from rowax._src import compat, contexts, dispatch
from rowax._src.kernels import saving, sharding
from rowax._src.kernels.selection import Implementation, iterate_candidates
from rowax._src.kernels.sharding import AxisSplit, Labels, Shard, ShardingRule
from rowax._src.kernels.tiling import Schedule

KERNELS: dict[str, "Kernel"] = {}
_PROCESS_TOKEN = secrets.token_hex()
_EXPORT_REASON = "an exported program contains only portable XLA"
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of a kernel call, which is its primitive's only parameter."""

    operands: PyTreeDef
    results: PyTreeDef
    options: tuple[tuple[str, Any], ...]
    implementation: str

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return jax.tree.unflatten(self.operands, leaves)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run an implementation or a rule with this call's `options` and `implementation`."""
        with contexts.implementation(self.implementation):
            return function(*arguments, **dict(self.options))

    def __repr__(self) -> str:
        return repr({"implementation": self.implementation, **dict(self.options)})


class Kernel:
    """A primitive with its XLA reference, its transformation rules and its implementations.

    Operands and results are pytrees of arrays, in which None marks an absent one. Options are
    hashable keywords, which the reference, every rule and every implementation receive too.

    Args:
        name: stored in saved programs. The primitive is called `rowax_<name>`.
        get_result_types: maps `(*operands)` to the `ShapeDtypeStruct` of each result.
        reference: maps `(schedule, *operands)` to the results, in XLA that runs on any platform.
        version: stored in saved programs. Increment it when operands, options or results change.
        uniform: whether, under `shard_map`, the results are the same on every device.
    """

    def __init__(
        self,
        name: str,
        get_result_types: Callable[..., Any],
        reference: Callable[..., Any],
        version: int,
        uniform: bool = False,
    ) -> None:
        self.name, self.get_result_types, self.reference = name, get_result_types, reference
        self.version, self._uniform, KERNELS[name] = version, uniform, self
        self.implementations: list[Implementation] = []
        self.migrations: dict[int, Callable[..., Any]] = {}  # Run an earlier version's call.
        self.forward: Kernel | None = None  # The kernel of which this one is the VJP.
        self.backward: Kernel | None = None
        self._forward_operand_count = 0
        self._vmap_rule: Callable[..., Any] | None = None
        self._sharding_rule: ShardingRule | None = None
        self.primitive = primitive = Primitive(f"rowax_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._get_result_avals)
        batching.primitive_batchers[primitive] = self._batch
        for platform in {None, "cpu", "cuda", *dispatch.BACKEND_PLATFORMS.values()}:
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(self, *operands: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        results = jax.tree.structure(self.get_result_types(*operands, **options))
        requested = contexts.requested_backend.value
        call = Call(structure, results, tuple(sorted(options.items())), requested)
        leaves = leaves if self._uniform else sharding.unify_varying_axes(leaves)
        if self.backward:
            return jax.tree.unflatten(results, _bind_with_vjp(self, call, *leaves))
        return jax.tree.unflatten(results, self.primitive.bind(*leaves, call=call))

    def def_jvp(self, rule: Function) -> Function:
        """Set the derivative: `(operands, tangents)` to the tangent of the first result.

        A tangent that is known to be zero is None. Later results must be integers.
        """

        def jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
            results = self.primitive.bind(*primals, call=call)
            nonzero = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
            first = call.apply(rule, call.unflatten(primals), call.unflatten(nonzero))
            zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
            return results, [zeros[0] if first is None else first, *zeros[1:]]

        ad.primitive_jvps[self.primitive] = jvp
        return rule

    def def_vjp(self, backward: "Kernel", operand_count: int) -> None:
        """Set the kernel from `(*operands, *results, cotangent)` to the float operands' cotangents.

        `cotangent` is that of the first result. Later results are residuals, whose values each
        implementation defines, so both kernels always run on the same implementation.
        """
        self.backward, backward.forward = backward, self
        backward._forward_operand_count = operand_count

    def def_linear_in(self, *positions: int) -> None:
        """Set the derivative of a kernel that is linear in each of these operands."""
        self.def_jvp(functools.partial(self.compute_linear_tangent, positions))

    def compute_linear_tangent(
        self, positions: Sequence[int], operands: Any, tangents: Any, **options: Any
    ) -> Array | None:
        """Sum the first results with each operand at `positions` replaced by its tangent."""
        calls = [
            self(*operands[:n], tangents[n], *operands[n + 1 :], **options)
            for n in positions
            if tangents[n] is not None
        ]
        return sum_tangents([jax.tree.leaves(results)[0] for results in calls])

    def def_transpose(self, rule: Function) -> Function:
        """Set the transpose: `(cotangent, *operands)` to the cotangent of the linear operand.

        That operand has no value yet, and `is_linear` identifies it.
        """

        def transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[Array | None]:
            if type(cotangents[0]) is ad.Zero:
                return [None] * len(leaves)
            linear = [ad.is_undefined_primal(leaf) for leaf in leaves]
            pairs = zip(leaves, linear, strict=True)
            operands = call.unflatten(_strip_aval(x.aval) if flag else x for x, flag in pairs)
            cotangent = call.apply(rule, cotangents[0], *operands)
            cotangent = sharding.reshard_like(cotangent, leaves[linear.index(True)].aval)
            return [cotangent if flag else None for flag in linear]

        ad.primitive_transposes[self.primitive] = transpose
        return rule

    def def_vmap(self, rule: Function) -> Function:
        """Set the `vmap` rule: `(size, mapped, *operands)` to results with a leading batch axis.

        `mapped` mirrors the operands with booleans, and mapped ones have their batch axis first.
        Without a rule, or if it returns None, the kernel runs once per example.
        """
        self._vmap_rule = rule
        return rule

    def def_sharding(
        self, get_labels: Callable[..., Labels], sharded_results: bool = False
    ) -> Callable[[Function], Function]:
        """Set what one device does with its shard. Without a rule, XLA partitions the reference."""

        def define_rule(run_local: Function) -> Function:
            self._sharding_rule = ShardingRule(get_labels, run_local, sharded_results)
            return run_local

        return define_rule

    def def_replicated(self) -> None:
        """Run the full kernel on every device, so that each can use a back end."""

        def get_labels(*operands: Any, **options: Any) -> Labels:
            results = self.get_result_types(*operands, **options)
            return sharding.label_replicated(operands), sharding.label_replicated(results)

        self.def_sharding(get_labels)(lambda _, *operands, **options: self(*operands, **options))

    def def_composite(self, function: Callable[..., Any]) -> None:
        """Take all rules, and the CPU implementation, from an equivalent function of other kernels.

        Results after the first must be integers.
        """

        def jvp(operands: Any, tangents: Any, **options: Any) -> Array:
            structure: Any
            leaves, structure = jax.tree.flatten(operands)
            flat_tangents = structure.flatten_up_to(tangents)
            perturbed = {n: x for n, x in enumerate(flat_tangents) if x is not None}

            def compute_first_result(values: dict[int, Array]) -> Array:
                inputs = structure.unflatten(values.get(n, x) for n, x in enumerate(leaves))
                return jax.tree.leaves(function(*inputs, **options))[0]

            primals = {n: leaves[n] for n in perturbed}
            return jax.jvp(compute_first_result, [primals], [perturbed])[1]

        def vmap(_: int, mapped: Any, *operands: Any, **options: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, mapped)
            return jax.vmap(functools.partial(function, **options), axes)(*operands)

        self.implementations.append(Implementation("numba", function))
        self.def_jvp(jvp)
        self.def_vmap(vmap)
        self.def_replicated()

    def run_on_device(
        self, call: Call, platform: str | None, schedule: Schedule, reason: str, *leaves: Array
    ) -> list[Array]:
        """Run the first implementation that supports the call, or the reference if `reason`."""
        operands, owner = call.unflatten(leaves), self.forward or self
        family, requested = owner.reference.__module__.rpartition(".")[0], call.implementation
        if not reason and requested == "xla":
            reason = 'rowax.implementation("xla") asks for it'
        candidates = iterate_candidates(owner.implementations, family, platform, requested)
        for candidate in () if reason else candidates:
            try:
                if self.forward:  # The residuals are this candidate's if it ran the forward call.
                    run_forward = functools.partial(call.apply, candidate.run)
                    jax.eval_shape(run_forward, *operands[: self._forward_operand_count])
                else:
                    results = call.apply(candidate.run, *operands)
            except dispatch.UnsupportedError as error:
                if isinstance(error, dispatch.UnavailableError) and candidate.backend == requested:
                    raise RuntimeError(
                        f"rowax.implementation({requested!r}) cannot run {self.name}: {error}."
                    ) from None
                reason = str(error)
                continue
            if self.forward:
                results = call.apply(cast(Any, candidate.backward), *operands)
            dispatch.record_choice(dispatch.Choice(self.name, candidate.backend, ""))
            return jax.tree.leaves(results)
        reason = reason or "the XLA reference is the default on this platform"
        dispatch.record_choice(dispatch.Choice(self.name, "xla", reason))
        return jax.tree.leaves(call.apply(self.reference, schedule, *operands))

    def _run_eagerly(self, *leaves: Array, call: Call) -> list[Array]:
        with jax.disable_jit(False):
            return _jit_primitive(self.primitive, call)(*leaves)

    def _get_result_avals(self, *avals: ShapedArray, call: Call) -> list[ShapedArray]:
        operands = call.unflatten(map(_strip_aval, avals))
        results = jax.tree.leaves(call.apply(self.get_result_types, *operands))
        mesh = max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))
        manual = {} if self._uniform else {"manual_axis_type": avals[0].manual_axis_type}
        replicated = jax.NamedSharding(mesh, jax.P())
        types = [ShapedArray(x.shape, x.dtype, sharding=replicated, **manual) for x in results]
        if self._sharding_rule is None:
            return types
        labels = call.apply(self._sharding_rule.get_labels, *operands)
        if self._sharding_rule.sharded_results and mesh.are_all_axes_explicit:
            pairs = zip(types, sharding.get_shardings(mesh, labels, avals, types)[1], strict=True)
            return [aval.update(sharding=placement) for aval, placement in pairs]
        # The last tables among the operands are returned as results, and keep their shardings.
        count = sum("V" in label for label in labels[1])
        tables = [aval for aval, label in zip(avals, labels[0], strict=True) if "V" in label]
        returned = [aval.update(weak_type=False) for aval in tables[len(tables) - count :]]
        return types[: len(types) - count] + returned

    def _batch(self, leaves: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> Any:
        mapped = [axis is not None for axis in axes]
        pairs = zip(leaves, axes, strict=True)
        leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]

        def run_example(example: list[Array | None]) -> list[Array]:
            inputs = [x if y is None else y for x, y in zip(leaves, example, strict=True)]
            return self.primitive.bind(*inputs, call=call)

        results, size = None, leaves[mapped.index(True)].shape[0]
        if rule := self._vmap_rule:
            results = call.apply(rule, size, call.unflatten(mapped), *call.unflatten(leaves))
        if results is None:
            examples = [x if flag else None for x, flag in zip(leaves, mapped, strict=True)]
            results = lax.map(run_example, examples)
        results = jax.tree.leaves(results)
        return results, [0] * len(results)

    def _lower(
        self, platform: str | None, context: mlir.LoweringRuleContext, *values: Any, call: Call
    ) -> Any:
        """`platform` is None for any platform that has no lowering of its own, such as a TPU."""
        avals = context.avals_in
        compute: saving.FlatFunction
        if compat.may_be_partitioned(context):
            compute, context = self._partition(call, platform, context)
        else:
            schedule = Schedule.TILED if platform == "cpu" else Schedule.ONE_PASS
            reason = _EXPORT_REASON if compat.is_exporting(context) else ""
            compute = functools.partial(self.run_on_device, call, platform, schedule, reason)
        if compat.is_exporting(context):
            indices = call.unflatten(range(len(avals)))
            saved_call = saving.SavedCall(self.name, self.version, indices, dict(call.options))
            compute = saving.attach_call_metadata(saved_call, compute)

        # Implementations are independent of meshes, so they are traced on unsharded types.
        unsharded = context.replace(
            avals_in=[ShapedArray(x.shape, x.dtype) for x in avals],
            avals_out=[ShapedArray(x.shape, x.dtype) for x in context.avals_out],
        )
        with sharding.use_auto_mesh(sharding.get_explicit_mesh(*avals)):
            return mlir.lower_fun(compute, multiple_results=True)(unsharded, *values)

    def _partition(
        self, call: Call, platform: str | None, context: mlir.LoweringRuleContext
    ) -> tuple[Callable[..., list[Array]], mlir.LoweringRuleContext]:
        """Apply the sharding rule where possible, or else let XLA partition the reference."""
        rule, avals, exported = self._sharding_rule, context.avals_in, compat.is_exporting(context)
        reason = _EXPORT_REASON if exported else "XLA partitions it over the devices"
        reference = functools.partial(self.run_on_device, call, platform, Schedule.ONE_PASS, reason)
        if rule is None or exported:
            return reference, context
        labels = call.apply(rule.get_labels, *call.unflatten(avals))
        mesh = compat.get_mesh(context, allow_flat=sharding.is_replicated(labels))
        if mesh is None:
            return reference, context

        def run_local(splits: Iterable[AxisSplit], *shards: Array) -> list[Array]:
            shard = Shard._make([*splits, platform == "cpu"])
            with sharding.use_empty_mesh():
                return jax.tree.leaves(call.apply(rule.run_local, shard, *call.unflatten(shards)))

        def partition_by_types(*leaves: Array) -> list[Array]:
            return sharding.call_with_shard_map(labels, run_local, leaves, avals, context.avals_out)

        def partition_by_callback(*leaves: Array) -> list[Array]:
            # The callback loads a CPU's Numba code, so no other process may reuse its executable.
            identity = f"{self.name} {self.version} {call} {_PROCESS_TOKEN * (platform == 'cpu')}"
            results = list(map(_strip_aval, context.avals_out))
            return sharding.call_with_partitioning(labels, run_local, leaves, results, identity)

        def partition_by_compiler(*leaves: Array) -> list[Array]:
            auto_mesh = sharding.make_auto_mesh(mesh)
            results = reference(*sharding.constrain_replicated(labels[0], leaves, auto_mesh))
            return sharding.constrain_replicated(labels[1], results, auto_mesh)

        if mesh.are_all_axes_explicit and sharding.get_explicit_mesh(*avals):
            return partition_by_types, context
        if with_callbacks := compat.enable_partitioning_callbacks(context, platform, mesh):
            return partition_by_callback, with_callbacks
        return partition_by_compiler, context


def define_kernel(
    get_result_types: Callable[..., Any], *, version: int, uniform: bool = False
) -> Callable[..., Kernel]:
    """Make a `Kernel` with the decorated function as its reference, and under its name."""
    return lambda function: Kernel(function.__name__, get_result_types, function, version, uniform)


def restore_call(description: bytes, sizes: Sequence[int]) -> saving.FlatFunction | None:
    """Return a saved kernel call on flat operands, or warn and return None for another version."""
    name, version, indices, options = saving.decode_call(description, sizes)
    kernel = KERNELS.get(name)
    run = kernel and (kernel if kernel.version == version else kernel.migrations.get(version))
    if run is None:
        warnings.warn(
            f"The program uses version {version} of the kernel {name}, which this rowax does not "
            "implement, so it runs the slower XLA code stored with it. Export the program again.",
            stacklevel=2,
        )
        return None
    return lambda *x: jax.tree.leaves(run(*jax.tree.map(x.__getitem__, indices), **options))


def is_linear(operand: Array | ShapeDtypeStruct | None) -> bool:
    """In a transpose rule, whether this is the operand whose cotangent is requested."""
    return isinstance(operand, ShapeDtypeStruct)


def sum_tangents(tangents: Sequence[Array | None]) -> Array | None:
    """Sum the tangents, among which None stands for zero."""
    terms = [tangent for tangent in tangents if tangent is not None]
    return functools.reduce(operator.add, terms) if terms else None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _bind_with_vjp(kernel: Kernel, call: Call, *leaves: Array) -> list[Array]:
    return kernel.primitive.bind(*leaves, call=call)


def _run_forward(kernel: Kernel, call: Call, *leaves: Array) -> tuple[list[Array], Any]:
    results = kernel.primitive.bind(*leaves, call=call)
    return results, (leaves, results)


def _run_backward(kernel: Kernel, call: Call, residuals: Any, cotangents: list[Array]) -> Any:
    leaves, results = residuals
    inputs = *call.unflatten(leaves), *results, cotangents[0]
    gradients = iter(jax.tree.leaves(call.apply(cast(Kernel, kernel.backward), *inputs)))
    return tuple(
        sharding.reshard_like(next(gradients), x) if jnp.issubdtype(x.dtype, jnp.floating) else None
        for x in map(jax.typeof, leaves)
    )


_bind_with_vjp.defvjp(_run_forward, _run_backward)


def _strip_aval(aval: ShapedArray) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(aval.shape, aval.dtype)


@functools.lru_cache(maxsize=256)
def _jit_primitive(primitive: Primitive, call: Call) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, call=call))
