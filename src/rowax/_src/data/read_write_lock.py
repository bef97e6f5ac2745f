"""A lock for many readers or one writer, which the standard library lacks."""

import contextlib
import threading
from collections.abc import Iterator


class ReadWriteLock:
    """A waiting writer blocks new readers. A writer may acquire it again; a reader must not."""

    def __init__(self) -> None:
        self._entry_lock = threading.RLock()
        self._condition = threading.Condition()
        self._reader_count = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ReadWriteLock, ()  # A pickled or deep-copied lock is a new, released one.

    @contextlib.contextmanager
    def acquire_shared(self) -> Iterator[None]:
        with self._entry_lock, self._condition:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._reader_count -= 1
                self._condition.notify()

    @contextlib.contextmanager
    def acquire_exclusive(self) -> Iterator[None]:
        with self._entry_lock:
            with self._condition:
                self._condition.wait_for(lambda: not self._reader_count)
            yield
