"""A saved program's directory: the manifest, the files that it lists, and the stored weights."""

import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.formats import Format, Variable
from rowax._src.messages import format_option

FILE = "manifest.json"
STARTUP, MAIN, PREDICT = "startup", "main", "predict"
FEED_DESC, VOCABULARY = "data.proto", "vocab.txt"
SYMBOLIC_SIZE = -1
_FORMAT = Format("rowax.program", version=3)
# SHA-256 reads 0.4 GB/s on a CPU without instructions for it. XXH3 is bound by memory on any CPU.
CHECKSUM_ALGORITHM = "xxh3_128"
_HASH_CONSTRUCTORS: dict[str, Any] = {"sha256": hashlib.sha256, "xxh3_128": xxhash.xxh3_128}
_VARIABLE_LISTS = ("variables", "feeds", "fetches", "predict_feeds", "predict_fetches")


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of a program's `manifest.json`.

    Attributes:
        variables: the state.
        feeds, fetches: what the training step takes and returns beside the state.
        predict_feeds, predict_fetches: the same for prediction; empty where there is none.
        predict_variables: the names of the variables that prediction reads.
        state_files: the `.npy` file of each variable whose trained value is stored.
        bounds: for integer feeds, the number of rows or classes that they index.
        platforms: where the programs run.
        jax_version: the JAX that exported them.
        checksums: the hex digest of each program, asset and stored variable, by file name.
        checksum_algorithm: `"xxh3_128"`, or `"sha256"` before format version 3.
        metadata: the JSON values passed to `export`.
    """

    variables: tuple[Variable, ...]
    feeds: tuple[Variable, ...]
    fetches: tuple[Variable, ...]
    predict_feeds: tuple[Variable, ...]
    predict_fetches: tuple[Variable, ...]
    predict_variables: list[str]
    state_files: dict[str, str]
    bounds: dict[str, int]
    platforms: list[str]
    jax_version: str
    checksums: dict[str, str]
    checksum_algorithm: str
    metadata: dict[str, Any]


def read_manifest(path: StrPath) -> Manifest:
    """Read the manifest of the program in the directory `path`, without loading the program."""
    file = Path(path) / FILE
    if not file.is_file():
        raise FileNotFoundError(f"{path} is not a saved program: it has no {FILE}.")
    with _FORMAT.parse_fields(file.read_bytes(), file) as fields:
        for key in _VARIABLE_LISTS:
            fields[key] = tuple(Variable(**v | {"shape": tuple(v["shape"])}) for v in fields[key])
        # Version 1 stored no weights, and its prediction took every variable.
        fields.setdefault("state_files", {})
        fields.setdefault("predict_variables", [variable.name for variable in fields["variables"]])
        if fields.setdefault("checksum_algorithm", "sha256") not in _HASH_CONSTRUCTORS:
            raise KeyError(fields["checksum_algorithm"])
        return Manifest(**fields)


def write_manifest(directory: Path, manifest: Manifest) -> None:
    (directory / FILE).write_bytes(_FORMAT.dumps(dataclasses.asdict(manifest)).encode())


def read_state(path: StrPath, *, verify: bool = True) -> dict[str, np.ndarray]:
    """Return the weights that `export(..., state=)` stored, as read-only memory-mapped arrays.

    No program is loaded, so this works with any version of JAX.

    Args:
        path: the program's directory.
        verify: read each file once, and raise `ValueError` if its checksum is not the manifest's.
    """
    return map_state(Path(path), read_manifest(path), verify)


def map_state(directory: Path, manifest: Manifest, verify: bool) -> dict[str, np.ndarray]:
    import ml_dtypes

    state: dict[str, np.ndarray] = {}
    for variable in manifest.variables:
        if variable.name not in manifest.state_files:
            continue
        file = directory / manifest.state_files[variable.name]
        # `.npy` stores only the item size of extension dtypes such as bfloat16.
        dtype = getattr(ml_dtypes, variable.dtype, variable.dtype)
        try:
            array: np.ndarray = np.lib.format.open_memmap(file, "r")
            array = array.view(dtype) if array.dtype.kind == "V" else array
            if (array.shape, array.dtype.name) != (variable.shape, variable.dtype):
                raise ValueError(f"expected {variable}")
        except (ValueError, EOFError) as error:
            raise ValueError(f"{file} is corrupt ({error}). Export it again.") from None
        state[variable.name] = array
    if verify:
        verify_checksums(directory, manifest, manifest.state_files.values())
    return state


def verify_checksums(directory: Path, manifest: Manifest, names: Iterable[str]) -> None:
    """Raise `ValueError` unless each file in `names` has the checksum that `manifest` lists."""
    for name in names:
        actual = compute_checksum(directory / name, manifest.checksum_algorithm)
        if actual != manifest.checksums.get(name):
            raise ValueError(f"{directory / name} is corrupt (checksum mismatch). Export it again.")


def compute_checksum(file: Path, algorithm: str = CHECKSUM_ALGORITHM) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, _HASH_CONSTRUCTORS[algorithm]).hexdigest()


def list_program_files(directory: Path) -> list[Path]:
    """Return the files in `directory` that belong to the program, according to its manifest."""
    manifest = read_manifest(directory)
    names = {FILE, FEED_DESC, *manifest.checksums}
    if "vocabulary_checksum" in manifest.metadata:  # Version 1 did not list its vocabulary.
        names.add(VOCABULARY)
    return [entry for entry in directory.iterdir() if entry.name in names and entry.is_file()]


def check_output_directory(path: StrPath, overwrite: bool) -> None:
    """Raise unless `path` is new, is empty, or contains only a program and `overwrite` is set."""
    directory = Path(path)
    atomic.require_writable(directory)
    try:
        program_files = list_program_files(directory)
    except (OSError, ValueError):
        atomic.require_empty(path)
        return
    if not overwrite:
        raise FileExistsError(
            f"{path} already contains a program. Choose another directory, or replace it with "
            f"{format_option('overwrite')}."
        )
    temporary_files = directory.glob(atomic.TEMPORARY_PATTERN)
    if unrelated := sorted({*directory.iterdir()} - {*program_files, *temporary_files}):
        raise FileExistsError(
            f"{unrelated[0]} is not part of the program and would be lost. "
            "Move it, or choose another directory."
        )
