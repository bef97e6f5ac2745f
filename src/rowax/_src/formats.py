"""Versioned JSON documents and array descriptions, shared by the stored formats."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PARSE_ERRORS = (json.JSONDecodeError, UnicodeDecodeError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Format:
    """A document type, and its newest supported version."""

    name: str
    version: int

    def dumps(self, fields: dict[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version} | fields, indent=2) + "\n"

    @contextlib.contextmanager
    def parse_fields(self, text: str | bytes, file: Path) -> Iterator[dict[str, Any]]:
        """Yield the fields. A missing or mistyped field in the block reports `file` as corrupt."""
        try:
            fields = json.loads(text)
            name, version = fields.pop("format"), fields.pop("version")
            if name != self.name:
                raise ValueError(f"{file} is a {name!r} file, not a {self.name!r} file.")
            if version > self.version:
                raise ValueError(
                    f"{file} has format version {version}, but this rowax reads up to version "
                    f"{self.version}. Upgrade rowax."
                )
            yield fields
        except (*_PARSE_ERRORS, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{file} is corrupt, or is not a {self.name!r} file "
                f"({type(error).__name__}: {error})."
            ) from error


@dataclasses.dataclass(frozen=True)
class Variable:
    """An array that a saved program or a Paddle model stores, takes or returns.

    Attributes:
        name: in a program, the path of the leaf, joined by `/`.
        shape: -1 stands for a free size, such as the batch size or a `Ragged`'s capacity.
        dtype: NumPy's name for it.
        persistable: whether it persists across steps, and so belongs in a checkpoint.
        lod_level: 0 for an array, else the depth of a `Ragged` whose values have `shape`.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    persistable: bool = False
    lod_level: int = 0

    def __str__(self) -> str:
        return f"{'Ragged of ' * self.lod_level}{self.dtype}{list(self.shape)}"
