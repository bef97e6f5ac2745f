"""Settings for the tests and their subprocesses, and names that docstring examples may use."""

import importlib.metadata
import importlib.util
import os
from pathlib import Path

import pytest

os.environ["JAX_NUM_CPU_DEVICES"] = "8"
# Compilation dominates the tests' time. Tests marked `default_flags` enable the optimizations.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
# A GPU would otherwise round float32 products to 10 bits, and preallocate memory for one worker.
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

# JAX 0.10's older CPU emitters compile a third faster. With this flag, XLA reads `XLA_FLAGS` again
# for each compilation, so that tests marked `default_flags` can keep the default emitters.
SELECTS_EMITTERS = importlib.metadata.version("jaxlib").startswith("0.10.")
if SELECTS_EMITTERS:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_flags_reset=true".strip()

# Without the CUDA plugin, the Triton kernels run in Triton's interpreter.
if not importlib.util.find_spec("jax_cuda13_plugin"):
    os.environ["TRITON_INTERPRET"] = "1"

# The Triton modules have no doctests, and Triton is optional.
collect_ignore_glob = ["src/*triton*"]


@pytest.fixture(autouse=True)
def _populate_doctest_namespace(request, doctest_namespace):
    import jax
    import numpy as np
    import optax

    import rowax as rx

    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np, optax=optax, rx=rx, Path=Path)
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


@pytest.fixture(autouse=True)
def _set_compiler_flags(request, monkeypatch):
    import jax

    disable_optimizations = request.node.get_closest_marker("default_flags") is None
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(disable_optimizations))
    if SELECTS_EMITTERS:
        flag = f"--xla_cpu_use_fusion_emitters={str(not disable_optimizations).lower()}"
        monkeypatch.setenv("XLA_FLAGS", f"{os.environ['XLA_FLAGS']} {flag}")
    if jax.config.values["jax_disable_most_optimizations"] != disable_optimizations:
        jax.config.update("jax_disable_most_optimizations", disable_optimizations)
        jax.clear_caches()  # The flag is not part of jit's cache key.


def pytest_collection_modifyitems(items):
    """Group the tests marked `default_flags`, so that JAX's caches are rarely cleared."""
    items.sort(key=lambda item: item.get_closest_marker("default_flags") is None)
