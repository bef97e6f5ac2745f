"""Paddle's MultiSlot text, and the feed description, `data.proto`, that lists its slots."""

import dataclasses
import math
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google.protobuf import text_format

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.containers import Ragged
from rowax._src.data import files
from rowax._src.data.batcher import concatenate_ranges
from rowax._src.messages import format_excerpt, format_values
from rowax._src.paddle import schema

SlotColumn: TypeAlias = Ragged | np.ndarray | pa.LargeListArray
Shapes = dict[str, Sequence[int]]
ValuesAndCounts = dict[str, tuple[np.ndarray, np.ndarray]]

_CHUNK_LINES = 4096
_TYPES = ("uint64", "uint32", "float")


@dataclasses.dataclass(frozen=True)
class Slot:
    """One field of each example.

    Attributes:
        type: "uint64" or "uint32" for ids, "float" for float32.
        is_dense: whether every example has the same number of values.
        is_used: False for a slot that is in the file, but is skipped.
        shape: a dense slot's, with -1 first for the batch.
    """

    name: str
    type: str = "uint64"
    is_dense: bool = False
    is_used: bool = True
    shape: Sequence[int] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        if not self.name or self.type not in _TYPES or min(self.shape[1:], default=1) < 1:
            raise ValueError(
                f"the slot {format_excerpt(self.name)} needs a name, a type among {list(_TYPES)} "
                "and positive sizes after the first, but is "
                f"{format_excerpt(self.type)}{list(self.shape)}."
            )


@dataclasses.dataclass(frozen=True)
class FeedDesc:
    """The contents of a `data.proto`. `pipe_command` is stored as text, and never run."""

    slots: Sequence[Slot]
    batch_size: int = 32
    pipe_command: str | None = None
    name: str = "MultiSlotDataFeed"

    def __post_init__(self) -> None:
        object.__setattr__(self, "slots", tuple(self.slots))
        if not 0 < len({slot.name for slot in self.slots}) == len(self.slots):
            raise ValueError("a feed description needs slots, with distinct names.")
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {self.batch_size}.")


def read_feed_desc(path: StrPath) -> FeedDesc:
    """Read a `data.proto`."""
    text, desc = files.read_text(path), schema.make_message("DataFeedDesc")
    try:
        text_format.Parse(text, desc)
        slots = desc.multi_slot_desc.slots
        present = [key for key in ("batch_size", "pipe_command", "name") if desc.HasField(key)]
        return FeedDesc(
            [Slot(s.name, s.type, s.is_dense, s.is_used, s.shape) for s in slots],
            **{key: getattr(desc, key) for key in present},
        )
    except text_format.ParseError as error:
        line, reason = error.GetLine() or 1, format_excerpt(error, 150)
        raise ValueError(f"{path}:{line}: not a feed description ({reason}).") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def write_feed_desc(path: StrPath, desc: FeedDesc) -> None:
    """Write a `data.proto`, with the same bytes as Paddle."""
    fields = dataclasses.asdict(desc)
    slots = [{key: value for key, value in slot.items() if value} for slot in fields.pop("slots")]
    message = schema.make_message("DataFeedDesc", multi_slot_desc={"slots": slots}, **fields)
    atomic.write_bytes(path, text_format.MessageToString(message).encode())


def read_multislot(
    paths: files.Paths,
    desc: FeedDesc,
    *,
    pipe_command: str | None = None,
    raw_ids: bool | Collection[str] = False,
    encoding: str | None = None,
) -> dict[str, SlotColumn]:
    """Read MultiSlot text: on each line, for each slot, a count and then that many values.

    Args:
        paths: one or several files, directories or globs, plain or compressed.
        desc: the slots. `desc.pipe_command` is not run.
        pipe_command: a shell command that turns each file, on its input, into MultiSlot text.
        raw_ids: the slots, or True for all slots of ids, that keep their 64 bits, for an `IdMap`
            or `hash_ids`. Each is an Arrow column of uint64 lists, or a uint64 array if dense.
        encoding: as for `read_text`.

    Returns:
        For each used slot, all B examples: a host `Ragged` of `[N]`, or `[B, ...]` if it is dense.
        Ids are int32 and floats float32. `Batcher` splits them into batches.

    Example:
        >>> path = Path("part-0")
        >>> _ = path.write_text("3 5 0 7 1 1\\n1 4 1 0\\n")
        >>> slots = [rx.data.Slot("words"), rx.data.Slot("label", is_dense=True, shape=(-1, 1))]
        >>> columns = rx.data.read_multislot(path, rx.data.FeedDesc(slots))
        >>> columns["words"].to_lists(), columns["label"].tolist()
        ([[5, 0, 7], [4]], [[1], [0]])
    """
    id_slots = [slot.name for slot in desc.slots if slot.is_used and slot.type != "float"]
    requested = [raw_ids] if isinstance(raw_ids, str) else raw_ids or ()
    raw = set(id_slots if requested is True else requested)
    if unknown := raw.difference(id_slots):
        raise ValueError(
            f"raw_ids names {format_values(sorted(unknown))}, but the used slots of ids are "
            f"{format_values(id_slots)}."
        )
    parts: list[ValuesAndCounts] = []
    slots = desc.slots
    shapes: Shapes = {x.name: x.shape[1:] for x in desc.slots if x.is_dense and x.shape}
    for root in files.expand_paths(paths):
        for path in files.list_documents(root):
            text = _read_piped_text(path, pipe_command, encoding)
            lines, line_numbers = files.find_nonblank_lines(text)
            for start in range(0, len(lines), _CHUNK_LINES):
                chunk = lines[start:][:_CHUNK_LINES]
                parts.append(_parse_lines(chunk, line_numbers[start:], slots, shapes, raw, path))
    if not parts:
        raise ValueError(f"{root}: there are no examples.")
    columns: dict[str, SlotColumn] = {}
    for name in parts[0]:
        values, counts = map(np.concatenate, zip(*(part[name] for part in parts), strict=True))
        if name in shapes:
            columns[name] = values.reshape(len(counts), *shapes[name])
        elif name in raw:  # A `Ragged` would narrow them.
            offsets = np.r_[0, counts.cumsum(dtype=np.int64)]
            columns[name] = pa.LargeListArray.from_arrays(offsets, values)
        else:
            columns[name] = Ragged.from_lengths(values, counts)
    return columns


def _read_piped_text(path: Path, command: str | None, encoding: str | None) -> bytes:
    data = files.read_bytes(path)
    if command is not None:
        process = subprocess.run(command, shell=True, input=data, capture_output=True, check=False)
        if process.returncode:
            message = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(
                f"{path}: the pipe command {format_excerpt(command)} ended with status "
                f"{process.returncode}: {format_excerpt(message, 150)}."
            )
        data = process.stdout
    return files.Decoder(path, encoding).decode(data)


def _parse_lines(
    lines: pa.Array,
    line_numbers: np.ndarray,
    slots: Sequence[Slot],
    shapes: Shapes,
    raw: set[str],
    path: Path,
) -> ValuesAndCounts:
    """Return each used slot's values and counts. All `lines` are parsed in lockstep, by slot.

    A dense slot that declares no shape takes that of its first example, which enters `shapes`.
    """
    split = pc.ascii_split_whitespace(lines)
    fields, bounds = split.flatten(), split.offsets.to_numpy().astype(np.int64)
    cursors, ends = bounds[:-1], bounds[1:]

    def reject_fields(is_invalid: np.ndarray, positions: np.ndarray, problem: str) -> None:
        if is_invalid.any():
            position = positions[is_invalid.argmax()]
            line = line_numbers[np.searchsorted(ends, position, side="right")]
            problem = problem.format(format_excerpt(fields[position]))
            raise ValueError(f"{path}:{line}: in the slot {format_excerpt(slot.name)}, {problem}.")

    def read_values(positions: np.ndarray, dtype: pa.DataType, narrow: bool = True) -> np.ndarray:
        cells = fields.take(positions)
        try:
            values = cells.cast(dtype).to_numpy()
        except pa.ArrowInvalid:
            if len(positions) == 1:
                reject_fields(np.ones(1, bool), positions, f"{{}} is not a {dtype} number")
            halves = np.array_split(positions, 2)
            return np.concatenate([read_values(half, dtype, narrow) for half in halves])
        if dtype == pa.float32() and np.isinf(values).any():
            has_digit = pc.match_substring_regex(cells, r"\d").to_numpy(zero_copy_only=False)
            reject_fields(np.isinf(values) & has_digit, positions, "{} overflows float32")
        if dtype == pa.float32() or not narrow:
            return values
        ids = values.view(np.int64)  # As in Paddle, 2**64 - 1 is -1.
        is_overflow = (ids > np.iinfo(np.int32).max) | (ids < -1)
        reject_fields(is_overflow, positions, "{} overflows int32 (see raw_ids)")
        return ids.astype(np.int32)

    parsed = {}
    for slot in slots:
        reject_fields(cursors >= ends, ends - 1, "the count is missing after {}")
        counts = read_values(cursors, pa.uint64())
        is_truncated = (counts < 0) | (counts >= ends - cursors)
        reject_fields(is_truncated, cursors, "the line has fewer than {} values")
        if slot.is_used:
            if slot.is_dense:
                size = math.prod(shapes.setdefault(slot.name, (int(counts[0]),)))
                reject_fields(counts != size, cursors, f"the count is {{}}, but must be {size}")
            dtype = pa.float32() if slot.type == "float" else pa.uint64()
            positions = concatenate_ranges(cursors + 1, counts)
            parsed[slot.name] = read_values(positions, dtype, slot.name not in raw), counts
        cursors = cursors + 1 + counts
    reject_fields(
        cursors < ends,
        cursors,
        "which is the last, {} follows the values. Check the counts, or declare each further "
        "slot with is_used=False",
    )
    return parsed
