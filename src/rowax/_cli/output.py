"""Results go to stdout, and other messages to stderr. Control characters are escaped in both."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rowax._src.messages import escape_controls


def join_fields(fields: Iterable[object]) -> str:
    """Return a tab-separated line. A tab inside a field is escaped, to keep the columns aligned."""
    return "\t".join(map(escape_controls, fields))


def print_note(text: str) -> None:
    print(escape_controls(text), file=sys.stderr, flush=True)


def print_error(text: str) -> None:
    print_note(f"error: {' '.join(line.strip() for line in text.split(chr(10)))}")


def print_result(summary: Any, lines: Iterable[str], as_json: bool) -> None:
    for line in [json.dumps(summary)] if as_json else lines:
        print(join_fields(line.split("\t")))
    sys.stdout.flush()


def format_metrics(means: Mapping[str, float]) -> str:
    loss_first = sorted(means, key=lambda name: name != "loss")
    return ", ".join(f"{name} {means[name]:.4f}" for name in loss_first)


def format_table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    """Return one line per row, with aligned columns."""
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


@contextlib.contextmanager
def show_progress() -> Iterator[Callable[[float | None, str], None]]:
    """Yield `update_progress(fraction, text)`, which draws a bar if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda fraction, text: None
        return
    import rich.console
    import rich.progress

    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task("starting", total=None)

    def update_progress(fraction: float | None, text: str) -> None:
        total = None if fraction is None else 1
        bar.update(task, completed=fraction, description=escape_controls(text), total=total)

    with bar:
        yield update_progress
