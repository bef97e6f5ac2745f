"""Atomic, durable writes of files and directories."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

StrPath = str | os.PathLike[str]

TEMPORARY_PATTERN = ".rowax-*.tmp"
"""A glob for what a write leaves behind when its process is killed."""


@contextlib.contextmanager
def open_file(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` on exit. An error leaves `path` unchanged."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _make_temporary_path(target.parent)
    try:
        with _attribute_errors(path):
            with temporary_path.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                _flush_to_disk(file.fileno())
            temporary_path.replace(target)  # Windows renames no file that is open.
    finally:
        temporary_path.unlink(missing_ok=True)
    _sync_path(target.parent)


def write_bytes(path: StrPath, data: bytes) -> None:
    with open_file(path) as file:
        file.write(data)


def require_empty(path: StrPath) -> None:
    """Raise `FileExistsError` unless `path` is missing or an empty directory."""
    target = Path(path)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{path} exists and is not an empty directory. Choose another name.")


def require_writable(path: StrPath) -> None:
    """Raise `PermissionError` if `path` cannot be written."""
    target = Path(path)
    parent = next(
        directory for directory in (target, *target.absolute().parents) if directory.exists()
    )
    if (parent != target and not parent.is_dir()) or not os.access(parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: {parent} is not a writable directory.")


@contextlib.contextmanager
def create_directory(path: StrPath, *, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary directory that becomes `path` on exit. An error leaves `path` unchanged.

    `path` must be missing or empty unless `replace` is set. The old contents are deleted after the
    rename; a crash in between leaves them beside `path`, under a hidden name.
    """
    target = Path(path).resolve()
    if not (replace and target.is_dir()):
        require_empty(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A mounted volume or the working directory cannot be swapped, so its entries are.
    is_in_place = target.is_dir() and (
        os.path.ismount(target) or target == Path.cwd() or not os.access(target.parent, os.W_OK)
    )
    parent = target if is_in_place else target.parent
    temporary_path, backup_path = _make_temporary_path(parent), _make_temporary_path(parent)
    try:
        with _attribute_errors(path):
            temporary_path.mkdir()
            yield temporary_path
            for entry in [*temporary_path.rglob("*"), temporary_path]:
                _sync_path(entry)
            if is_in_place:
                backup_path.mkdir()
                for entry in (
                    set(target.iterdir()) - {temporary_path, backup_path} if replace else ()
                ):
                    entry.rename(backup_path / entry.name)
                for entry in list(temporary_path.iterdir()):
                    entry.rename(target / entry.name)
            else:
                if replace and target.exists():
                    target.rename(backup_path)
                elif target.exists():
                    target.rmdir()  # Windows renames nothing over a directory, even an empty one.
                temporary_path.rename(target)
    finally:
        if backup_path.exists() and not target.exists():
            backup_path.rename(target)
        shutil.rmtree(temporary_path, ignore_errors=True)
    _sync_path(parent)
    shutil.rmtree(backup_path, ignore_errors=True)


def _make_temporary_path(directory: Path) -> Path:
    return directory / TEMPORARY_PATTERN.replace("*", os.urandom(6).hex())


@contextlib.contextmanager
def _attribute_errors(path: StrPath) -> Iterator[None]:
    """Make an `OSError` name `path`, if it names a temporary path or none."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and ".rowax-" not in str(error.filename)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


def _sync_path(path: Path) -> None:
    windows = sys.platform == "win32"
    # Windows cannot open a directory, and flushes only a handle that may write.
    if windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        _flush_to_disk(descriptor)
    finally:
        os.close(descriptor)


def _flush_to_disk(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the data in the drive's cache. Network volumes offer nothing more.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
