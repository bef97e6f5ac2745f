"""A run's directory: `run.json`, the files that it lists, and the lock of its single writer.

`run.json` stores the checksum of each file that is written once, and an id that the checkpoint
repeats. So an unrelated file is neither read as part of the run nor deleted with it.
"""

import codecs
import contextlib
import dataclasses
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rowax._cli import checkpoints
from rowax._cli.checkpoints import Position
from rowax._cli.options import IMDB, Settings
from rowax._src import atomic
from rowax._src.formats import Format

FILE, CHECKPOINT, VOCABULARY = "run.json", "checkpoint.npz", "vocab.txt"
VECTORS = "vectors.txt"
_FORMAT = Format("rowax.run", version=2)
_PATHS = ("data", "test")
_PROGRAM_1 = ("manifest.json", "startup.jax", "main.jax", "predict.jax", "data.proto", VOCABULARY)

SettingsType = TypeVar("SettingsType", bound=Settings)
FileWriters = Mapping[str, Callable[[Path], object]]
"""File names, each with the function that writes that file."""


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's directory. Runs of format 1 have no `id`, and few checksums in `files`."""

    path: Path
    model: str
    settings: dict[str, Any]
    id: str | None
    files: dict[str, int | None]

    @property
    def has_checkpoint(self) -> bool:
        return self.id is not None or self.model != "word2vec"

    def parse_settings(self, cls: type[SettingsType]) -> SettingsType:
        stored = self.settings
        if self.id is None:
            names = {field.name for field in dataclasses.fields(cls)}
            stored = cls.VERSION_1 | {name: stored[name] for name in names & stored.keys()}
        try:
            return cls(**{name: stored[name] for name in stored.keys() - cls.UNSAVED})
        except TypeError as error:
            raise ValueError(f"{self.path / FILE} is corrupt ({error}).") from error

    def verify_settings(self) -> None:
        """Raise unless the settings hash to `id`, which the checkpoint repeats."""
        initial_files = {name: crc for name, crc in self.files.items() if name != VECTORS}
        if self.id not in (None, _compute_run_id(self.model, self.settings, initial_files)):
            raise ValueError(
                f"{self.path / FILE} is corrupt or was edited: its settings do not match its run "
                "id, so the run cannot resume. Restore the file, or start a new run."
            )

    def verify_file(self, name: str) -> Path:
        """Return the path of the run's file `name`, after verifying its checksum."""
        file = self.path / name
        if name not in self.files or self.files[name] not in (None, compute_checksum(file)):
            raise ValueError(f"{file} is corrupt, was edited or is from another run.")
        return file

    def load_checkpoint(
        self, name_filter: Callable[[str], bool] = lambda name: True
    ) -> tuple[dict[str, np.ndarray], Position]:
        if not self.has_checkpoint:
            raise ValueError(f"{self.path} is finished, and was saved without a checkpoint.")
        return checkpoints.load_checkpoint(self.path / CHECKPOINT, self.id, name_filter)

    def is_run_entry(self, entry: Path) -> bool:
        """Return whether `entry`, or everything under it, is verifiably part of the run."""
        name = entry.relative_to(self.path).as_posix()
        if entry.is_dir():
            is_listed = any(file.startswith(f"{name}/") for file in self.files)
            return is_listed and all(map(self.is_run_entry, entry.iterdir()))
        try:
            if name == CHECKPOINT:
                self.load_checkpoint(lambda name: False)
            elif name != FILE and not entry.match(atomic.TEMPORARY_PATTERN):
                self.verify_file(name)
        except ValueError:
            return False
        return True


def read_run(path: Path) -> Run:
    file = path / FILE
    if not file.is_file():
        raise FileNotFoundError(f"{path} contains no run ({FILE}). Use `rowax train --out DIR`.")
    with _FORMAT.parse_fields(file.read_bytes(), file) as fields:
        if "id" not in fields:
            fields |= {"id": None, "files": _list_version_1_files(**fields)}
        return Run(path, **fields)


def compute_checksum(file: Path) -> int:
    """Return a CRC of `file` that ignores a BOM and CRs, which Git or an editor may add."""
    with file.open("rb") as stream:
        crc, block = 0, stream.read(2**20).removeprefix(codecs.BOM_UTF8)
        while block:
            crc, block = zlib.crc32(block.replace(b"\r", b""), crc), stream.read(2**20)
    return crc


def compute_lines_checksum(words_crc: int) -> int:
    """Convert format 1's CRC of newline-joined words to the file's, which ends in a newline."""
    return zlib.crc32(b"\n", words_crc)


class Writer:
    """Saves one run. The first checkpoint creates the directory; later ones replace one file."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path, self._overwrite = path, overwrite
        self.run = read_run(path) if resume else None
        if not self.run:
            self._check_output_directory()
            return
        for temporary_path in path.glob(atomic.TEMPORARY_PATTERN):
            temporary_path.unlink()

    def create_run(
        self,
        model: str,
        settings: Settings,
        files: FileWriters,
        state: Mapping[str, ArrayLike],
        position: Position,
    ) -> None:
        self._check_output_directory()
        with atomic.create_directory(self.path, replace=self._overwrite) as directory:
            fields, checksums = _serialize_settings(settings), _write_files(directory, files)
            run_id = _compute_run_id(model, fields, checksums)
            run = Run(self.path, model, fields, run_id, checksums)
            checkpoints.save_checkpoint(directory / CHECKPOINT, state, position, run.id)
            _write_run_file(run, directory)
        self.run = run

    def save_checkpoint(self, state: Mapping[str, ArrayLike], position: Position) -> None:
        checkpoints.save_checkpoint(self.path / CHECKPOINT, state, position, self._verify_run().id)

    def add_files(self, files: FileWriters) -> None:
        """Write those of a finished run's `files` that do not exist yet."""
        run = self._verify_run()
        existing = {name for name in run.files if (self.path / name).exists()}
        if missing := {name: write for name, write in files.items() if name not in existing}:
            self.run = dataclasses.replace(run, files=run.files | _write_files(self.path, missing))
            _write_run_file(self.run, self.path)

    def _verify_run(self) -> Run:
        """Raise if the run was replaced: the lock fails if deleted, and across containers."""
        run, stored = self.run, read_run(self.path) if (self.path / FILE).exists() else None
        if not (run and stored) or (stored.id or stored.settings) != (run.id or run.settings):
            raise FileExistsError(f"checkpoint not saved: another process replaced {self.path}.")
        return run

    def _check_output_directory(self) -> None:
        try:
            run = read_run(self.path)
        except (OSError, ValueError):
            atomic.require_empty(self.path)
            return
        if not self._overwrite:
            raise FileExistsError(
                f"{self.path} already contains a run. Pass --resume, --overwrite or another --out."
            )
        for entry in sorted(self.path.iterdir()):
            if not run.is_run_entry(entry):
                raise FileExistsError(
                    f"{entry} is not part of the run as rowax wrote it, and would be lost. "
                    "Move it, or choose another directory."
                )


@contextlib.contextmanager
def lock_directory(path: Path, *, resume: bool, overwrite: bool) -> Iterator[Writer]:
    """Yield the only writer of `path`, which is locked until the block or the process ends."""
    import filelock

    atomic.require_writable(path)
    # The lock file is in the parent directory, since a new run replaces the directory.
    target = path.resolve()
    file = target.parent / f".{target.name}.rowax-lock"
    new_parents = [directory for directory in target.parents if not directory.exists()]
    if not new_parents and not os.access(target.parent, os.W_OK):
        file = Path(tempfile.gettempdir(), f"rowax-{zlib.crc32(os.fsencode(target)):x}.lock")
    try:
        lock = filelock.FileLock(file).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"another rowax command is writing {path}. Stop it, or choose another directory."
        ) from None
    try:
        with lock:
            try:
                yield Writer(path, resume, overwrite)
            finally:
                with contextlib.suppress(OSError):  # On Windows, filelock removes the file.
                    file.unlink()
    finally:
        with contextlib.suppress(OSError):  # Removes only empty directories.
            for directory in new_parents:
                directory.rmdir()


def _compute_run_id(model: str, settings: dict[str, Any], files: dict[str, int | None]) -> str:
    """Hash all but the data paths, so that equal runs give equal checkpoints from any directory."""
    fields = [model, settings | dict.fromkeys(_PATHS), files]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:32]


def _write_files(directory: Path, files: FileWriters) -> dict[str, int | None]:
    for name, write in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        write(directory / name)
    return {name: compute_checksum(directory / name) for name in files}


def _write_run_file(run: Run, directory: Path) -> None:
    fields = {name: value for name, value in vars(run).items() if name != "path"}
    atomic.write_bytes(directory / FILE, _FORMAT.dumps(fields).encode())


def _serialize_settings(settings: Settings) -> dict[str, Any]:
    """Return the fields to store, with absolute data paths, so that a run resumes from anywhere."""
    fields = {name: x for name, x in vars(settings).items() if name not in settings.UNSAVED}
    for name in _PATHS:
        if fields.get(name) not in (None, [IMDB]):
            fields[name] = [os.path.abspath(os.path.expanduser(path)) for path in fields[name]]
    return fields


def _list_version_1_files(model: str, settings: dict[str, Any]) -> dict[str, int | None]:
    names = {"word2vec": [VECTORS], "program": [f"program/{name}" for name in _PROGRAM_1]}
    files: dict[str, int | None] = dict.fromkeys(names.get(model, []))
    if (crc := settings.get("checksums", {}).get("vocabulary")) is not None:
        files[VOCABULARY] = compute_lines_checksum(crc)
    return files
