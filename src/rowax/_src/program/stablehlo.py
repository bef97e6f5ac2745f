"""Writing a function as a StableHLO portable artifact, and calling one from JAX.

StableHLO reads an artifact for five years, where `jax.export.deserialize` promises six months. So
nothing here opens JAX's container. The artifact's `main` takes the index of the platform, if it
was lowered for several, and then the flat arguments, whose symbolic sizes are refined before each
use. Each rowax kernel in it is then lowered again, to select an implementation for this device.
"""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend import mlir as artifacts
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from rowax._src import compat, contexts
from rowax._src.program import rewriting

Types = tuple[jax.ShapeDtypeStruct, ...]

# The oldest supported JAX reads this version, so it also opens what a newer JAX exports.
_TARGET_VERSION = "1.17.0"
# The vtable offsets, in JAX's flatbuffer, of the artifact and of its argument indices.
_ARTIFACT_FIELD, _INDICES_FIELD = 30, 34


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Artifact:
    """A saved function. `argument_indices` selects the arguments of `main`, if it omits some."""

    bytecode: bytes
    platforms: Sequence[str]
    argument_indices: Sequence[int] | None = None

    def check_readable(self) -> None:
        """Raise if this jaxlib cannot read the artifact."""
        with mlir.make_ir_context():
            artifacts.deserialize_portable_artifact(self.bytecode)

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        """Return the flat results for the flat `arguments`. Call this under `jit`."""
        if b"lapack_" in self.bytecode:
            # JAX loads LAPACK only when it lowers such a call itself.
            jax.jit(jax.lax.linalg.cholesky).lower(np.eye(1, dtype=np.float32))
        if self.argument_indices is not None:
            arguments = tuple(arguments[index] for index in self.argument_indices)
        return _call_p.bind(*arguments, artifact=self)


def serialize_artifact(exported: jax.export.Exported) -> bytes:
    """Serialize `exported` for `_TARGET_VERSION`, or warn if its operations need a newer one."""
    with mlir.make_ir_context():
        module = artifacts.deserialize_portable_artifact(exported.mlir_module_serialized)
        try:
            return artifacts.serialize_portable_artifact(module, _TARGET_VERSION)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            warnings.warn(
                f"{exported.fun_name} uses an operation that StableHLO {_TARGET_VERSION} lacks, so "
                f"a JAX older than {jax.__version__} may not load this program: {error}",
                stacklevel=2,
            )
            return exported.mlir_module_serialized


def extract_artifact(container: bytes) -> tuple[bytes, list[int]]:
    """Return the bytecode and argument indices in a `.jax` file of a version 1 program."""
    from flatbuffers import number_types, table

    root = table.Table(container, int.from_bytes(container[:4], "little"))
    bytecode = root.GetVectorAsNumpy(number_types.Uint8Flags, root.Offset(_ARTIFACT_FIELD))
    indices = root.GetVectorAsNumpy(number_types.Uint16Flags, root.Offset(_INDICES_FIELD))
    return bytecode.tobytes(), indices.tolist()


@functools.lru_cache(maxsize=8)
def _specialize_module(artifact: Artifact, types: Types, platform: str) -> bytes:
    """Return the module specialized to `platform` and `types`, with no symbolic size left."""
    if platform not in artifact.platforms:
        raise ValueError(f"this program was exported for {artifact.platforms}, not for {platform}.")
    with mlir.make_ir_context(), ir.Location.unknown():
        saved = artifacts.deserialize_portable_artifact(artifact.bytecode)
        signature = _get_main(saved).type
        rewriting.remove_shardings(saved)
        rewriting.mark_kernel_calls(saved)
        module = ir.Module.create()
        input_types = [
            ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in types
        ]
        with ir.InsertionPoint(module.body):
            main: Any = func.FuncOp("main", (input_types, signature.results))
        callee = mlir.merge_mlir_modules(module, "saved", saved)
        with ir.InsertionPoint(main.add_entry_block()):
            values = list(main.arguments)
            if len(artifact.platforms) > 1:
                values.insert(0, mlir.ir_constant(np.int32(artifact.platforms.index(platform))))
            values = list(map(stablehlo.convert, signature.inputs, values))
            func.ReturnOp(func.CallOp(signature.results, callee, values).results)
        return artifacts.refine_polymorphic_shapes(
            mlir.module_to_bytecode(module),
            enable_shape_assertions=True,
            validate_static_shapes=True,
            enable_shardy=True,
        )


def _get_main(module: ir.Module) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _get_types(avals: Sequence[Any]) -> Types:
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def _infer_result_types(*avals: ShapedArray, artifact: Artifact) -> list[ShapedArray]:
    bytecode = _specialize_module(artifact, _get_types(avals), artifact.platforms[0])
    with mlir.make_ir_context():
        module = ir.Module.parse(bytecode)
        return list(map(rewriting.get_aval, _get_main(module).type.results))


def _lower_call(context: mlir.LoweringRuleContext, *values: ir.Value, artifact: Artifact) -> Any:
    outer = context.module_context
    bytecode = _specialize_module(artifact, _get_types(context.avals_in), outer.platforms[0])
    module = ir.Module.parse(bytecode, outer.context)
    results = _get_main(module).type.results
    callee = mlir.merge_mlir_modules(outer.module, "program", module, outer.symbol_table)
    use_saved = contexts.requested_backend.value == "xla" or compat.may_be_partitioned(context)
    rewriting.resolve_kernel_markers(context, outer.symbol_table[callee], not use_saved)
    return func.CallOp(results, callee, values).results


_call_p = Primitive("rowax_program")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_infer_result_types)
mlir.register_lowering(_call_p, _lower_call)
