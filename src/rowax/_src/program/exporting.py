"""Saving init, step and predict functions, and trained weights, as one directory."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.formats import Variable
from rowax._src.program import feeds as feed_leaves
from rowax._src.program import flat, stablehlo
from rowax._src.program import manifest as layout
from rowax._src.program.feeds import Leaves, describe_variable, from_leaves
from rowax._src.program.flat import Batch, Init, Predict, State, Step, flatten_state
from rowax._src.program.loading import Program
from rowax._src.program.lowering import call_without_mesh, lower_function
from rowax._src.program.manifest import MAIN, PREDICT, STARTUP, SYMBOLIC_SIZE, Manifest

Shapes = dict[str, jax.ShapeDtypeStruct]

_SLOT_TYPES = {"int32": "uint64", "int64": "uint64", "float32": "float"}


class Asset(Protocol):
    """An object that writes itself to a file, such as a `Vocabulary` or an `IdMap`."""

    def save(self, path: Path, /) -> None: ...


def export(
    path: StrPath,
    init: Init | None = None,
    step: Step | None = None,
    predict: Predict | None = None,
    *,
    feeds: Batch,
    state: Any = None,
    assets: Mapping[str, Asset] | None = None,
    predict_feeds: Sequence[str] | None = None,
    fixed: Sequence[str] = (),
    bounds: Mapping[str, int] | None = None,
    metadata: Mapping[str, Any] | None = None,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
    overwrite: bool = False,
) -> None:
    """Save a program, which `load` runs without the model's code or types.

    Pass `init` and `step` for a program that trains, `predict` and `state` for one that serves,
    or all four. Each saved function runs once on `feeds` before anything is written.

    Args:
        path: a new or empty directory, which is written atomically.
        init: `key -> state`. The state is any pytree of arrays, such as parameters with their
            Optax state.
        step: `(state, batch) -> (state, fetches)`. `batch` is a dict like `feeds`, and the
            fetches are a dict of arrays or `Ragged`.
        predict: `(state, batch) -> fetches`.
        feeds: an example batch, `{name: array [B, ...] or Ragged}`. The program accepts any B
            and any capacity. A scalar stays a scalar.
        state: a trained state, or that of a loaded program. Only the variables that `predict`
            reads are stored, and only they need be present.
        assets: `{file name: object}` for vocabularies and id maps, each written by its `save`.
        predict_feeds: the feeds that `predict` reads, if not all.
        fixed: feeds that keep the example's shape, because they have no row per example.
        bounds: `{feed: V}` for ids and labels. The program rejects values outside `[0, V)`.
        metadata: JSON values to store in the manifest.
        platforms: the platforms to lower for; none of them need be available.
        overwrite: replace a program that is already at `path`.

    Example:
        >>> def predict(state, batch):
        ...     return {"score": rx.lookup_pool(state["table"], batch["ids"])}
        >>> trained = {"table": jnp.array([[1.0], [2.0], [4.0]]), "moments": jnp.ones((3, 1))}
        >>> batch = {"ids": rx.Ragged.from_lists([[0, 2], [2]])}
        >>> rx.program.export("scorer", predict=predict, feeds=batch, state=trained)
        >>> program = rx.program.load("scorer")
        >>> list(program.state), program.predict(program.state, batch)["score"].tolist()
        (['table'], [[5.0], [4.0]])
    """
    if (init is None) != (step is None) or (predict is None and state is not None):
        raise TypeError("export takes init together with step, and state together with predict.")
    if init is None and state is None:
        raise TypeError("export needs init and step, or predict and a trained state.")
    if not isinstance(feeds, Mapping):
        raise TypeError(f"feeds must be an example batch, {{name: array}}, not {type(feeds)}.")
    bounds = {name: int(bound) for name, bound in (bounds or {}).items()}
    for name in [*(predict_feeds or ()), *fixed, *bounds]:
        if name not in feeds:
            raise ValueError(f"there is no feed {name!r}; the feeds are {list(feeds)}.")
    layout.check_output_directory(path, overwrite)
    inputs = feed_leaves.make_symbolic_leaves(feeds, fixed)
    predict_names = feeds if predict_feeds is None else predict_feeds
    predict_inputs = {name: inputs[name] for name in predict_names} if predict else {}

    def lower_functions() -> tuple[dict[str, jax.export.Exported], Shapes, Shapes]:
        functions = flat.FlatFunctions(init or (lambda key: state), step, predict)
        shapes = functions.state_shapes

        def run_step(state: State, inputs: Leaves) -> tuple[State, Leaves]:
            state, fetches = functions.step(state, from_leaves(inputs))
            return state, _as_leaves(fetches)

        def run_predict(state: State, inputs: Leaves) -> Leaves:
            # These zeros are dead code, so XLA never allocates them.
            unused = {name: jnp.zeros_like(shapes[name]) for name in shapes if name not in state}
            return _as_leaves(functions.predict(state | unused, from_leaves(inputs)))

        programs, required = {}, {}
        if step:
            programs[STARTUP] = lower_function(functions.init, platforms, flat.SEED)
            programs[MAIN] = lower_function(run_step, platforms, shapes, inputs)
        if predict:
            required = _find_used_variables(run_predict, shapes, predict_inputs)
            programs[PREDICT] = lower_function(run_predict, platforms, required, predict_inputs)
        return programs, shapes if step else required, required

    programs, variables, required = call_without_mesh(lower_functions)
    outputs = {name: jax.tree.unflatten(p.out_tree, p.out_avals) for name, p in programs.items()}
    weights = {} if state is None else _get_host_weights(state, required)
    manifest = Manifest(
        variables=tuple(describe_variable(n, [x], persistable=True) for n, x in variables.items()),
        feeds=_describe_leaves(inputs),
        fetches=_describe_leaves(outputs[MAIN][1] if step else {}),
        predict_feeds=_describe_leaves(predict_inputs),
        predict_fetches=_describe_leaves(outputs.get(PREDICT, {})),
        predict_variables=list(required),
        state_files={name: f"state-{index}.npy" for index, name in enumerate(weights)},
        bounds=bounds,
        platforms=list(platforms),
        jax_version=jax.__version__,
        checksums={},
        checksum_algorithm=layout.CHECKSUM_ALGORITHM,
        metadata=dict(metadata or {}),
    )
    artifacts = {
        name: stablehlo.Artifact(stablehlo.serialize_artifact(exported), manifest.platforms)
        for name, exported in programs.items()
    }
    _run_example(manifest, artifacts, weights, feeds)

    with atomic.create_directory(path, replace=overwrite) as directory:
        for name, exported in programs.items():
            (directory / f"{name}.mlirbc").write_bytes(artifacts[name].bytecode)
            (directory / f"{name}.jax").write_bytes(exported.serialize())
        for name, array in weights.items():
            # The header of a `.npy` file keeps the data aligned as XLA needs to map it.
            storable = array if array.dtype.isbuiltin == 1 else array.view(f"V{array.itemsize}")
            np.save(directory / manifest.state_files[name], storable)
        _write_assets(directory, assets or {})
        checksums = {x.name: layout.compute_checksum(x) for x in sorted(directory.iterdir())}
        layout.write_manifest(directory, dataclasses.replace(manifest, checksums=checksums))
        if step and manifest.feeds and all(map(_is_slot_compatible, manifest.feeds)):
            _write_feed_desc(directory, manifest.feeds, feed_leaves.get_batch_size(feeds))
        layout.check_output_directory(path, overwrite)  # `path` may have changed during the export.


def _run_example(
    manifest: Manifest,
    artifacts: dict[str, stablehlo.Artifact],
    weights: dict[str, np.ndarray],
    feeds: Batch,
) -> None:
    """Run each function as `load` would, on a CPU if possible, to save accelerator memory.

    If none of `manifest.platforms` is present, only refine the functions for the example's shapes.
    """
    # The example only specifies shapes, so its ids need not be within `bounds`.
    program = Program(dataclasses.replace(manifest, bounds={}), artifacts, weights)

    def call_functions(feeds: Batch) -> Any:
        state, fetches = program.step(program.init(), feeds) if MAIN in artifacts else ({}, {})
        outputs = program.predict(state | program.state, feeds) if PREDICT in artifacts else {}
        return state, fetches, outputs

    feeds = jax.device_get(dict(feeds))
    with jax.set_mesh(None):
        for platform in sorted(manifest.platforms, key=lambda name: name != "cpu"):
            try:
                device = jax.local_devices(backend=platform)[0]
            except RuntimeError:
                continue
            with jax.default_device(device):
                jax.block_until_ready(call_functions(feeds))
            return
        jax.eval_shape(lambda: call_functions(feeds))


def _find_used_variables(
    function: Callable[[State, Leaves], Leaves], shapes: Shapes, inputs: Leaves
) -> Shapes:
    """Return the entries of `shapes` on which a result of `function` depends."""
    jaxpr = jax.make_jaxpr(function)(shapes, inputs).jaxpr
    _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return {name: shapes[name] for name in itertools.compress(sorted(shapes), used)}


def _get_host_weights(state: Any, required: Shapes) -> dict[str, np.ndarray]:
    """Return the variables of `state` that `required` lists, as C-ordered NumPy arrays."""
    leaves = flat.get_named_leaves(state, "state")
    leaves = {name: leaves[name] for name in required if name in leaves}
    flat.check_state(jax.eval_shape(flatten_state, leaves), required, "the state argument", "init")

    def copy_to_host(name: str) -> np.ndarray:
        leaf = leaves[name]
        array = leaf if isinstance(leaf, np.ndarray) else flatten_state({name: leaf})[name]
        return np.asarray(array, required[name].dtype, order="C")

    return {name: copy_to_host(name) for name in required}


def _write_assets(directory: Path, assets: Mapping[str, Asset]) -> None:
    for name, asset in assets.items():
        is_reserved = name in (layout.FILE, layout.FEED_DESC)
        if Path(name).name != name or is_reserved or (directory / name).exists():
            raise ValueError(f"the asset {name!r} needs an unused file name without a directory.")
        asset.save(directory / name)


def _is_slot_compatible(feed: Variable) -> bool:
    """Return whether MultiSlot text can store `feed`: one array or number list per example."""
    is_dense = (feed.lod_level, feed.shape[:1]) == (0, (SYMBOLIC_SIZE,))
    is_sequence = (feed.lod_level, feed.shape) == (1, (SYMBOLIC_SIZE,))
    return feed.dtype in _SLOT_TYPES and (is_dense or is_sequence)


def _write_feed_desc(directory: Path, feeds: Sequence[Variable], batch_size: int) -> None:
    from rowax._src.paddle.multislot import FeedDesc, Slot, write_feed_desc

    slots = [
        Slot(feed.name, _SLOT_TYPES[feed.dtype])
        if feed.lod_level
        else Slot(feed.name, _SLOT_TYPES[feed.dtype], is_dense=True, shape=feed.shape)
        for feed in feeds
    ]
    write_feed_desc(directory / layout.FEED_DESC, FeedDesc(slots, batch_size))


def _as_leaves(fetches: dict[str, Any]) -> Leaves:
    return {name: feed_leaves.get_feed_leaves(value) for name, value in fetches.items()}


def _describe_leaves(leaves_by_name: Leaves) -> tuple[Variable, ...]:
    return tuple(describe_variable(name, leaves) for name, leaves in leaves_by_name.items())
