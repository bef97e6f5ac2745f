"""Formats values and option names for one-line error messages."""

import re
from collections.abc import Iterable

_MAX_VALUES = 8
# Control characters, line separators, bidirectional overrides and isolates, and surrogates.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(value: object) -> str:
    """Return `str(value)` with escapes for the characters that control a terminal or end a field.

    Joiners and non-ASCII spaces, which `repr` also escapes, are part of ordinary text and stay.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(value))


def format_excerpt(value: object, width: int = 60) -> str:
    """Return `value` truncated to `width`, quoted, and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= width else text[: width - 3] + "...")


def format_values(values: Iterable[object]) -> str:
    """Join the excerpts of the first `_MAX_VALUES` of `values`."""
    items = list(values)
    ellipsis = ", ..." * (len(items) > _MAX_VALUES)
    return ", ".join(map(format_excerpt, items[:_MAX_VALUES])) + ellipsis


def format_option(name: str) -> str:
    """Format a keyword argument that is also a command-line option."""
    return f"`{name}=`"


def format_flags(message: str) -> str:
    """Rewrite each `format_option` in `message` as a flag, such as `--text-column`."""
    return re.sub(r"`([a-z_]+)=`", lambda match: "--" + match[1].replace("_", "-"), message)
