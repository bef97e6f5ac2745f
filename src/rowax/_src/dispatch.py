"""The back ends, and the record of which one each kernel call used, which `rowax.explain` shows."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

BACKEND_PLATFORMS = {"numba": "cpu", "triton": "cuda"}
"""The lowering platform of each back end, in order of preference.

A back end's implementations are in the modules `kernels/<family>/<back end>.py`.
"""


class UnsupportedError(Exception):
    """An implementation does not support a call. `rowax.explain` shows the message."""


class UnavailableError(UnsupportedError):
    """A back end cannot run here at all, which is an error if `rowax.implementation` names it."""


class Choice(NamedTuple):
    """The back end of one kernel call and, if that is "xla", the reason for the fallback."""

    kernel: str
    backend: str
    reason: str


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("", default=None)


@contextlib.contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Collect the choices that are made while a function is lowered and compiled."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def record_choice(choice: Choice) -> None:
    if (choices := _choices.get()) is not None:
        choices.append(choice)
