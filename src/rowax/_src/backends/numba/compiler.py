"""Two overrides of Numba's compiler, which reduce the latency of a first call.

They override private methods, so `cache.py` imports this module only for tested Numba versions.
"""

import contextlib
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys


class _LinkOnlyLibrary(JITCodeLibrary):
    """The LLVM IR of a function that only other compiled code calls.

    Numba would optimise it and make machine code, and then do both again in every caller.
    """

    codegen = types.SimpleNamespace(set_env=lambda *_: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class CalleeCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


@contextlib.contextmanager
def skip_registry_loading() -> Iterator[None]:
    """Skip Numba's import of all its registries, SciPy included, before a cache lookup.

    On a cache miss the compiler imports them. Garbage collection, which would traverse all of
    JAX's objects, is disabled meanwhile.
    """
    target = cpu_target.target_context

    def skip_refresh() -> None:
        del target.refresh
        rtsys.initialize(target)

    with global_compiler_lock:
        target.refresh = skip_refresh
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_gc_enabled:
                gc.enable()
            vars(target).pop("refresh", None)
