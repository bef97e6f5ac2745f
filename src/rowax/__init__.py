"""A training step should cost what it touches."""

import sys
from typing import Any

import lazy_loader

__version__ = "0.1.0"

# The names are listed in __init__.pyi. Each loads on first use, so that the command starts without
# JAX, and a program imports Flax, Optax and the data stack only if it uses them.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
if "jax" in sys.modules:
    from rowax._src import contexts as _contexts  # noqa: F401 (it must precede any trace)


def __getattr__(name: str) -> Any:
    value = _load(name)
    setattr(sys.modules[__name__], name, value)  # Later uses cost no more than any attribute.
    return value
