"""A checkpoint: the state and the position in the data, in one atomically replaced `.npz`."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rowax._src import atomic
from rowax._src.formats import Format

_FORMAT = Format("rowax.checkpoint", version=2)
_HEADER, _STATE = "header", "state/"


@dataclasses.dataclass
class Position:
    """A run's progress. The order of each epoch is determined by the seed and `epoch`.

    Attributes:
        epochs: the epoch count at which the run ends.
        epoch, batch: the next batch to train on.
        step: the number of batches trained on, over all epochs.
        examples, totals: this epoch's example count, and each metric summed over them.
        history, epoch_examples: each finished epoch's mean metrics, and its example count.
    """

    epochs: int
    epoch: int = 0
    batch: int = 0
    step: int = 0
    examples: int = 0
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    epoch_examples: list[int] = dataclasses.field(default_factory=list)

    @property
    def means(self) -> dict[str, float]:
        return {name: total / self.examples for name, total in self.totals.items()}

    def add_batch(self, size: int, metrics: Mapping[str, float]) -> None:
        self.batch, self.step, self.examples = self.batch + 1, self.step + 1, self.examples + size
        for name, mean in metrics.items():
            self.totals[name] = self.totals.get(name, 0.0) + mean * size

    def end_epoch(self) -> None:
        self.history.append(self.means)
        self.epoch_examples.append(self.examples)
        self.epoch, self.batch, self.examples, self.totals = self.epoch + 1, 0, 0, {}


def save_checkpoint(
    file: Path, state: Mapping[str, ArrayLike], position: Position, run_id: str | None
) -> None:
    """Replace `file` atomically: after a failure, the previous checkpoint is intact."""
    host_state = {name: np.asarray(array) for name, array in state.items()}
    dtypes = {name: array.dtype.name for name, array in host_state.items()}
    header = _FORMAT.dumps({"run": run_id, "position": vars(position), "dtypes": dtypes})
    arrays: dict[str, Any] = {_STATE + name: array for name, array in host_state.items()}
    arrays[_HEADER] = np.frombuffer(header.encode(), np.uint8)
    with atomic.open_file(file) as stream:
        np.savez(stream, **arrays)


def load_checkpoint(
    file: Path, run_id: str | None, name_filter: Callable[[str], bool]
) -> tuple[dict[str, np.ndarray], Position]:
    """Return the arrays that `name_filter` selects, and the position. `run_id` must match."""
    with file.open("rb") as stream:
        # The archive's CRCs detect corruption. The exception type depends on the corrupt byte.
        try:
            archive = np.lib.npyio.NpzFile(stream, allow_pickle=False)
            header = archive[_HEADER].tobytes()
            stored = {key: archive[key] for key in archive if name_filter(key.removeprefix(_STATE))}
        except Exception as error:
            raise ValueError(f"{file} is corrupt ({error}).") from error
    with _FORMAT.parse_fields(header, file) as fields:
        if fields.get("run") != run_id:
            raise ValueError(f"{file} is from another run than run.json, or one is corrupt.")
        dtypes = {name: dtype for name, dtype in fields["dtypes"].items() if name_filter(name)}
        state = {name: _as_dtype(stored[_STATE + name], dtypes[name]) for name in dtypes}
        return state, Position(**fields["position"])


def _as_dtype(array: np.ndarray, name: str) -> np.ndarray:
    """Restore an extension dtype such as bfloat16, of which `.npy` stores only the item size."""
    if array.dtype.name == name:
        return array
    import jax.numpy as jnp

    return array.view(jnp.dtype(name))
