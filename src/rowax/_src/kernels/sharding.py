"""Kernels on several devices.

Every device receives all ids and handles those in its shard of a table, so only rows are
communicated and no capacity can overflow. `call_with_shard_map` and `call_with_partitioning` apply
a kernel's `ShardingRule`. The other functions handle the meshes in JAX's types.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Labels = tuple[list[str], list[str]]
"""A string for each operand and for each result, whose letters name its leading axes: V for a
table's rows, D for its columns, B for the batch, and "-" for an axis that is never split."""

KEEP = "*"
"""The label of an operand that keeps its sharding."""


@dataclasses.dataclass(frozen=True)
class AxisSplit:
    """The mesh axes over which one dimension is split into `count` parts."""

    axes: tuple[Hashable, ...] = ()
    count: int = 1

    @property
    def index(self) -> Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: Any) -> Any:
        return lax.psum(tree, self.axes) if self.axes else tree

    def gather(self, array: Array, axis: int) -> Array:
        return lax.all_gather(array, self.axes, axis=axis, tiled=True) if self.axes else array

    def get_local_slice(self, array: Array, axis: int) -> Array:
        size = array.shape[axis] // self.count
        return lax.dynamic_slice_in_dim(array, self.index * size, size, axis)


class Shard(NamedTuple):
    """How a call is split: by the table's rows (V), by its columns (D) and by the batch (B)."""

    rows: AxisSplit
    columns: AxisSplit
    batch: AxisSplit
    has_cheap_loops: bool  # Whether a loop with a dynamic trip count is cheap, as it is on a CPU.


class ShardingRule(NamedTuple):
    """`labels(*operands)` names the splittable axes; `local(shard, *operands)` runs per device."""

    get_labels: Callable[..., Labels]
    run_local: Callable[..., Any]
    sharded_results: bool  # Whether, under Explicit axes, results are typed by their labels.


def label_replicated(*trees: Any) -> list[str]:
    """Return a replicated label for each leaf of `trees`."""
    return [""] * len(jax.tree.leaves(trees))


def is_replicated(labels: Labels) -> bool:
    return not any(letter.isalpha() for side in labels for letter in "".join(side))


def call_with_partitioning(
    labels: Labels,
    run_local: Callable[..., list[Array]],
    operands: Sequence[Array],
    results: Sequence[ShapeDtypeStruct],
    identity: str,
) -> list[Array]:
    """Run `run_local(splits, *operands)` on every device, under the compiler's shardings."""
    # The body only defines the results' shapes; the callback's code runs. JAX can be configured to
    # omit the callback from its persistent cache's key, so the body embeds a hash of `identity`.
    digest = np.frombuffer(hashlib.sha256(identity.encode()).digest()[:16], np.uint32)

    def make_placeholders(*_: Array) -> list[Array]:
        mark = jnp.stack(list(digest)).sum()
        return [jnp.full(x.shape, mark, x.dtype) for x in results]

    call = custom_partitioning(make_placeholders)
    call.def_partition(
        lambda mesh, ins, outs: (mesh, *_bind_shardings(mesh, labels, run_local, ins, outs)),
        sharding_rule=_make_propagation_rule(labels, operands, results),
        decode_shardings=not is_replicated(labels),
    )
    return call(*operands)


def call_with_shard_map(
    labels: Labels,
    run_local: Callable[..., list[Array]],
    operands: Sequence[Array],
    input_types: Sequence[ShapedArray],
    output_types: Sequence[ShapedArray],
) -> list[Array]:
    """Like `call_with_partitioning`, with shardings from the types, and so without a callback."""
    mesh = jax.sharding.get_abstract_mesh()
    function, *shardings = _bind_shardings(mesh, labels, run_local, input_types, output_types)
    outputs, inputs = jax.tree.map(lambda sharding: sharding.spec, shardings)
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, check_vma=False)(*operands)


def constrain_replicated(
    labels: Sequence[str], arrays: Sequence[Array], mesh: AbstractMesh
) -> list[Array]:
    """Constrain the `arrays` that have an empty label to be replicated.

    Otherwise XLA would scatter each device's shard of the ids into a separate table.
    """
    sharding = NamedSharding(mesh, PartitionSpec())
    pairs = zip(labels, arrays, strict=True)
    return [x if label else lax.with_sharding_constraint(x, sharding) for label, x in pairs]


def get_shardings(
    mesh: Mesh | AbstractMesh, labels: Labels, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[tuple[NamedSharding, ...], list[NamedSharding], dict[str, AxisSplit]]:
    """Return the shardings of the operands and of the results, and the `AxisSplit` of each letter.

    A dimension is split as in the first array that has it, if that divides it evenly in all.
    """
    arrays = list(zip([*labels[0], *labels[1]], [*operands, *results], strict=True))
    splits = dict.fromkeys("VDB", AxisSplit())
    for letter in splits:
        matches = [(array, label.index(letter)) for label, array in arrays if letter in label]
        for array, dimension in matches[:1]:
            used = {axis for split in splits.values() for axis in split.axes}
            named = jax.tree.leaves(array.sharding.spec[dimension])
            axes = tuple(axis for axis in named if axis not in used and mesh.shape[axis] > 1)
            count = math.prod(mesh.shape[axis] for axis in axes)
            if all(x.shape[axis] % count == 0 for x, axis in matches):
                splits[letter] = AxisSplit(axes, count)

    def get_sharding(label: str, array: ShapeDtypeStruct) -> NamedSharding:
        axes = (splits.get(letter, AxisSplit()).axes or None for letter in label)
        return array.sharding if label == KEEP else NamedSharding(mesh, PartitionSpec(*axes))

    shardings = list(itertools.starmap(get_sharding, arrays))
    return tuple(shardings[: len(operands)]), shardings[len(operands) :], splits


def _bind_shardings(
    mesh: Mesh | AbstractMesh, labels: Labels, run_local: Callable[..., Any], *arrays: Any
) -> tuple[Callable[..., Any], list[NamedSharding], tuple[NamedSharding, ...]]:
    """Return the per-device function, the results' shardings and the operands' shardings."""
    operands, results, splits = get_shardings(mesh, labels, *arrays)
    return functools.partial(run_local, splits.values()), results, operands


def _make_propagation_rule(
    labels: Labels, operands: Sequence[Array], results: Sequence[ShapeDtypeStruct]
) -> str:
    """Return a Shardy rule in which exactly the dimensions with equal letters are sharded alike."""
    unique = (f"f{index}" for index in itertools.count())

    def format_factors(label: str, array: Array | ShapeDtypeStruct) -> str:
        letters = label.ljust(array.ndim, "-")[: array.ndim]
        sizes = zip(letters, array.shape, strict=True)
        return " ".join(f"{x.lower()}{size}" if x.isalpha() else next(unique) for x, size in sizes)

    sides = map(format_factors, labels[0], operands), map(format_factors, labels[1], results)
    return " -> ".join(", ".join(side) for side in sides)


def get_explicit_mesh(*avals: ShapedArray) -> AbstractMesh | None:
    """Return the mesh of the first of `avals` that has Explicit axes."""
    return next((x.sharding.mesh for x in avals if x.sharding.mesh.explicit_axes), None)


def reshard_like(gradient: Array, aval: ShapedArray) -> Array:
    """Under Explicit axes, give `gradient` the sharding of `aval`, as JAX requires."""
    return jax.reshard(gradient, aval.sharding) if get_explicit_mesh(aval) else gradient


def replicate_tree(tree: Any, mesh: Mesh | AbstractMesh | None = None) -> Any:
    """Under Explicit axes, reshard the leaves as replicated, so that any indexing is allowed."""

    def replicate_leaf(leaf: Array) -> Array:
        target = mesh or get_explicit_mesh(jax.typeof(leaf))
        return leaf if target is None else jax.reshard(leaf, NamedSharding(target, PartitionSpec()))

    return jax.tree.map(replicate_leaf, tree)


def shard_like(result: Any, batch: Array, axes: int = 1) -> Any:
    """Under Explicit axes, shard the first `axes` axes of `result` like those of `batch`."""
    sharding = jax.typeof(batch).sharding
    if not sharding.mesh.explicit_axes:
        return result
    return jax.reshard(result, NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:axes])))


def use_auto_mesh(mesh: AbstractMesh | None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the compiler, and not the types, determines shardings."""
    if not mesh:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(make_auto_mesh(mesh))


def make_auto_mesh(mesh: AbstractMesh) -> AbstractMesh:
    axis_types = tuple(AxisType.Auto if x == AxisType.Explicit else x for x in mesh.axis_types)
    return mesh.update(axis_types=axis_types)


def use_empty_mesh() -> contextlib.AbstractContextManager[None]:
    """Return a context for tracing per-device code."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


def get_varying_axes(array: Array) -> frozenset[str]:
    """Under `shard_map`, return the mesh axes along which `array` differs between devices."""
    return jax.typeof(array).manual_axis_type.varying


def unify_varying_axes(arrays: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, type all `arrays` as varying along each axis along which one varies."""
    union = frozenset().union(*map(get_varying_axes, arrays))
    missing = [tuple(sorted(union - get_varying_axes(array))) for array in arrays]
    pairs = zip(arrays, missing, strict=True)
    return [lax.pcast(array, axes, to="varying") if axes else array for array, axes in pairs]
