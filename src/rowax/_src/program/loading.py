"""Running a saved program."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from rowax._src.atomic import StrPath
from rowax._src.formats import Variable
from rowax._src.program import manifest as layout
from rowax._src.program import stablehlo
from rowax._src.program.feeds import Leaves, check_leaves, from_leaves
from rowax._src.program.flat import Batch, State, check_state
from rowax._src.program.manifest import MAIN, PREDICT, STARTUP, Manifest


class Program:
    """A saved program, as `load` returns it. Its state is `{name: array}`.

    Attributes:
        manifest: its variables, feeds and fetches.
        state_shapes: the variables by name.
        state: the trained variables that `predict` reads, as read-only arrays mapped from disk.
            It is empty if `export` was called without `state`.
    """

    def __init__(
        self,
        manifest: Manifest,
        artifacts: Mapping[str, stablehlo.Artifact],
        state: Mapping[str, np.ndarray],
    ) -> None:
        self.manifest = manifest
        self.state_shapes = {variable.name: variable for variable in manifest.variables}
        self._stored_state = dict(state)
        self.state = dict(self._stored_state)
        # The structure of each function's results, with a 0 for each array.
        variables = dict.fromkeys(self.state_shapes, 0)
        results = {
            STARTUP: variables,
            MAIN: (variables, _get_fetch_structure(manifest.fetches)),
            PREDICT: _get_fetch_structure(manifest.predict_fetches),
        }
        self._functions = {
            name: self._compile_function(name, artifact, jax.tree.structure(results[name]))
            for name, artifact in artifacts.items()
        }

    def init(self, seed: int = 0) -> State:
        """Return the state of `init(jax.random.key(seed))`."""
        return self._get_function(STARTUP, "an init")(np.uint32(seed))

    def step(self, state: State, batch: Batch) -> tuple[State, dict[str, Any]]:
        """Run one training step. `state` is donated, so use only the returned state."""
        step = self._get_function(MAIN, "a step")
        state, fetches = step(state, self._prepare_inputs(batch, self.manifest.feeds))
        return state, from_leaves(fetches)

    def predict(self, state: Mapping[str, Any], batch: Batch) -> dict[str, Any]:
        """Return the fetches of `predict`. Variables and feeds that it never reads are optional."""
        predict = self._get_function(PREDICT, "a predict")
        variables = {name: state[name] for name in self.manifest.predict_variables if name in state}
        for name, stored in self._stored_state.items():
            if variables.get(name) is stored:
                variables[name] = self._device_state[name]
        inputs = self._prepare_inputs(batch, self.manifest.predict_feeds)
        return from_leaves(predict(variables, inputs))

    @functools.cached_property
    def _device_state(self) -> State:
        """A CPU reads the mapped files in place. An accelerator gets one copy for all calls."""
        with jax.ensure_compile_time_eval():
            return jax.device_put(self._stored_state)

    def _get_function(self, name: str, description: str) -> jax.stages.Wrapped:
        if name not in self._functions:
            raise ValueError(f"this program was exported without {description} function.")
        return self._functions[name]

    def _compile_function(
        self, name: str, artifact: stablehlo.Artifact, results: PyTreeDef
    ) -> jax.stages.Wrapped:
        names = self.manifest.predict_variables if name == PREDICT else self.state_shapes
        expected = {key: self.state_shapes[key] for key in names}

        def call_artifact(*arguments: Any) -> Any:
            if name != STARTUP:
                check_state(arguments[0], expected, "the state argument", "the program")
            return jax.tree.unflatten(results, artifact(*jax.tree.leaves(arguments)))

        return jax.jit(call_artifact, donate_argnums=(0,) if name == MAIN else ())

    def _prepare_inputs(self, batch: Batch, feeds: Sequence[Variable]) -> Leaves:
        names = [feed.name for feed in self.manifest.feeds]
        if not isinstance(batch, Mapping):
            raise TypeError(f"the batch must be a dict with the keys {names}, not {type(batch)}.")
        for name in batch:
            if name not in names:
                raise ValueError(f"the program has no feed {name!r}; its feeds are {names}.")
        return check_leaves(batch, feeds, self.manifest.bounds)


def load(path: StrPath, *, verify: bool = True) -> Program:
    """Open the program that `export` saved in the directory `path`.

    Loading runs nothing. Calling the program runs its StableHLO, so call only what you trust.

    Args:
        path: the program's directory.
        verify: read the stored weights once, and raise `ValueError` if a checksum is not the
            manifest's. The functions and assets are always verified.
    """
    directory, manifest = Path(path), layout.read_manifest(path)
    for variable in (*manifest.variables, *manifest.feeds):
        if jax.dtypes.canonicalize_dtype(variable.dtype).name != variable.dtype:
            raise ValueError(f"{variable.name!r} is {variable.dtype}. Set JAX_ENABLE_X64=1.")
    weight_files = set(manifest.state_files.values())
    layout.verify_checksums(directory, manifest, sorted(manifest.checksums.keys() - weight_files))
    names = [name for name in (STARTUP, MAIN, PREDICT) if f"{name}.jax" in manifest.checksums]
    artifacts = {name: _read_artifact(directory, name, manifest) for name in names}
    return Program(manifest, artifacts, layout.map_state(directory, manifest, verify))


def _get_fetch_structure(fetches: Sequence[Variable]) -> dict[str, list[int]]:
    return {fetch.name: [0] * (1 + fetch.lod_level) for fetch in fetches}


def _read_artifact(directory: Path, name: str, manifest: Manifest) -> stablehlo.Artifact:
    if (file := directory / f"{name}.mlirbc").name in manifest.checksums:
        bytecode, argument_indices = file.read_bytes(), None
    else:
        file = directory / f"{name}.jax"
        bytecode, argument_indices = stablehlo.extract_artifact(file.read_bytes())
    artifact = stablehlo.Artifact(bytecode, manifest.platforms, argument_indices)
    # The checksum matched, so any failure here is a version incompatibility.
    try:
        artifact.check_readable()
    except Exception as error:
        raise ValueError(
            f"{file} was exported by JAX {manifest.jax_version}, and the installed JAX "
            f"{jax.__version__} cannot read it. Install JAX {manifest.jax_version}, or export "
            "it again. Any stored weights still open with rowax.program.read_state."
        ) from error
    return artifact
