"""State that changes how a function is traced, and so is part of `jit`'s cache key.

Creating such a context changes the key of every jitted function. All are created here, on import,
so that lazily loading part of rowax inside a trace does not recompile the user's step.
"""

import contextlib
from collections.abc import Iterator

import jax
import jax.extend  # From JAX 0.12 it creates such contexts too.

from rowax._src.dispatch import BACKEND_PLATFORMS

requested_backend = jax.make_user_context("auto")
in_branch = jax.make_user_context(False)  # Whether a branch of `cond` or `switch` is being traced.
explain_log = jax.make_user_context(None)  # The list in which `explain` collects its findings.


@contextlib.contextmanager
def implementation(name: str) -> Iterator[None]:
    """Select the back end of the kernels traced in the context. It is part of `jit`'s cache key.

    Args:
        name: `"auto"` (the default) for each kernel's default on the platform; `"xla"` for
            portable XLA only; or `"triton"` for every Triton kernel on an NVIDIA GPU, with an
            error if Triton cannot run there. On other platforms it equals `"auto"`.

    Example:
        >>> with rx.implementation("xla"):
        ...     rx.lookup(jnp.array([[1.0], [2.0]]), [1])
        Array([[2.]], dtype=float32)
    """
    if name not in (names := ("auto", "xla", *BACKEND_PLATFORMS)):
        raise ValueError(f"implementation must be one of {names}, not {name!r}.")
    with requested_backend(name):
        yield
