"""The definition of intrinsics: Numba functions whose bodies are emitted as LLVM IR."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import base, types, typing
from numba.extending import intrinsic

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Context: TypeAlias = base.BaseContext
Intrinsic: TypeAlias = tuple[typing.Signature, Callable[..., Value]]


def define_intrinsic(define: Callable[..., Intrinsic], prefer_literal: bool = False) -> Any:
    """Wrap a function from argument types to `(signature, emit(context, builder, *values))`."""

    @functools.wraps(define)
    def infer(_: typing.Context, *argument_types: types.Type) -> Intrinsic:
        signature, emit = define(*argument_types)
        return signature, lambda context, builder, _, values: emit(context, builder, *values)

    # Numba binds a call's arguments to the parameters after the typing context.
    first = inspect.Parameter("typing_context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [first, *inspect.signature(define).parameters.values()]
    vars(infer)["__signature__"] = inspect.Signature(parameters)
    return intrinsic(prefer_literal=prefer_literal)(infer)
