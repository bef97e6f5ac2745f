import errno
import os
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rowax._src import atomic


def list_names(directory):
    return sorted(os.listdir(directory))


def imitate_windows(monkeypatch):
    """What Python and Microsoft document for `rename`, `open`, `_commit` and `is_mount`."""
    import fcntl

    opened, real = [], SimpleNamespace(open=os.open, fsync=os.fsync, path_open=Path.open)

    def open_path(path, *arguments, **options):
        opened.append((path, real.path_open(path, *arguments, **options)))
        return opened[-1][1]

    def wrap_rename(move, over_existing):
        def check_and_rename(source, target):
            if any(path.is_relative_to(source) and not file.closed for path, file in opened):
                raise PermissionError(errno.EACCES, "The file is being used by another process")
            if os.path.exists(target) and (os.path.isdir(target) or not over_existing):
                raise FileExistsError(errno.EEXIST, "The file already exists")
            move(source, target)

        return check_and_rename

    def open_file_only(path, flags, *arguments, **options):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real.open(path, flags, *arguments, **options)

    def fsync(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")

    def remove_tree(path, ignore_errors):
        for entry in sorted([*path.rglob("*"), path], reverse=True) if path.exists() else ():
            entry.rmdir() if entry.is_dir() else entry.unlink()

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(atomic.shutil, "rmtree", remove_tree)
    monkeypatch.setattr(os, "rename", wrap_rename(os.rename, over_existing=False))
    monkeypatch.setattr(os, "replace", wrap_rename(os.replace, over_existing=True))
    monkeypatch.setattr(os, "open", open_file_only)
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "open", open_path)
    monkeypatch.setattr(Path, "is_mount", None)


@pytest.fixture(params=["this system", "as Windows"], autouse=True)
def system(request, monkeypatch):
    if request.param == "as Windows" and sys.platform != "win32":
        imitate_windows(monkeypatch)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no fcntl")
@pytest.mark.parametrize("system", ["this system"], indirect=True)
@pytest.mark.parametrize("supported", [True, False])
def test_macos_flushes_the_drive_cache(tmp_path, monkeypatch, supported):
    import fcntl

    flushed = []

    def record_fcntl(descriptor, command):
        flushed.append((command, stat.S_ISDIR(os.fstat(descriptor).st_mode)))
        if not supported:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", record_fcntl)
    atomic.write_bytes(tmp_path / "file", b"whole")
    assert flushed == [(51, False), (51, True)] and (tmp_path / "file").read_bytes() == b"whole"


def test_a_file_is_replaced(tmp_path):
    for contents in b"old", b"new":
        atomic.write_bytes(tmp_path / "file", contents)
    assert list_names(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"new"


def test_the_old_directory_is_restored_if_the_rename_fails(tmp_path, monkeypatch):
    atomic.write_bytes(tmp_path / "run" / "old", b"1")
    rename = Path.rename

    def reject_temporary_directory(source, target):
        if (source / "new").exists():
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(source, target)

    monkeypatch.setattr(Path, "rename", reject_temporary_directory)
    with (
        pytest.raises(OSError),
        atomic.create_directory(tmp_path / "run", replace=True) as directory,
    ):
        (directory / "new").write_text("2")
    assert list_names(tmp_path) == ["run"] and list_names(tmp_path / "run") == ["old"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such modes")
def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(tmp_path):
    path = tmp_path / "new" / "file"
    atomic.write_bytes(path, b"old")
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    with atomic.open_file(tmp_path / "link") as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new" and path.stat().st_mode & 0o777 == 0o600
    assert list_names(path.parent) == ["file"]


def test_a_failed_write_keeps_the_old_file_and_names_it(tmp_path):
    atomic.write_bytes(tmp_path / "file", b"old")
    with (
        pytest.raises(OSError, match=r"No space.*file'"),
        atomic.open_file(tmp_path / "file") as file,
    ):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list_names(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"old"


@pytest.mark.parametrize("state", ["missing", "empty", "working directory"])
def test_a_directory_is_created_atomically_and_is_replaced_only_on_request(
    tmp_path, monkeypatch, state
):
    path = tmp_path / "run"
    if state != "missing":
        path.mkdir()
    if state == "working directory":
        monkeypatch.chdir(path)
    with atomic.create_directory(path) as directory:
        (directory / "first").write_text("1")
        assert not (path / "first").exists()
    with (
        pytest.raises(FileExistsError, match="not an empty directory"),
        atomic.create_directory(path),
    ):
        pass
    with pytest.raises(KeyboardInterrupt), atomic.create_directory(path, replace=True) as directory:
        (directory / "half").write_text("1")
        raise KeyboardInterrupt
    assert list_names(path) == ["first"]
    with atomic.create_directory(path, replace=True) as directory:
        (directory / "second").write_text("2")
    assert list_names("." if state == "working directory" else path) == ["second"]
    assert list_names(tmp_path) == ["run"]


def test_a_concurrently_written_directory_is_preserved(tmp_path):
    with (
        pytest.raises(OSError, match="run"),
        atomic.create_directory(tmp_path / "run") as directory,
    ):
        (directory / "local").write_text("1")
        atomic.write_bytes(tmp_path / "run" / "concurrent", b"2")
    assert list_names(tmp_path / "run") == ["concurrent"] and list_names(tmp_path) == ["run"]
