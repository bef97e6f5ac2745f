"""The training loop of every model: initialization or resume, checkpoints and the summary."""

import abc
import contextlib
import dataclasses
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rowax._cli import models, options, output, runs
from rowax._cli.checkpoints import Position
from rowax._cli.options import RunOptions, Settings

if TYPE_CHECKING:
    from rowax._src.program.flat import Batch, State

_SECONDS_BETWEEN_CHECKPOINTS = 300
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Waiting for each step's metrics would idle the device while the host packs the next batch.
_STEPS_IN_FLIGHT = 8


class Model(Protocol):
    """A model's compiled functions, or a saved program. Scalar fetches are means over the batch."""

    state_shapes: dict[str, Any]

    def init(self, seed: int) -> "State": ...
    def step(self, state: "State", batch: "Batch") -> tuple["State", dict[str, Any]]: ...
    def predict(self, state: "State", batch: "Batch") -> dict[str, Any]: ...


class TrainingResult(NamedTuple):
    """A finished run. `examples` and `epoch_seconds` exclude the work before a resume."""

    state: "State"
    position: Position
    examples: int
    epoch_seconds: list[float]
    out: Path | None


@dataclasses.dataclass(kw_only=True)
class Task(abc.ABC):
    """A model with its data, ready to train.

    Attributes:
        settings: as the run will record them. `checksums["data"]` identifies the examples.
        seed: for the model's initial state, in which `initial` overrides some or all variables.
        epochs: the epoch count, unless the run is resumed.
        epoch_size: the approximate examples per epoch, for the progress bar.
        files: to save with the first checkpoint.
        notes: messages to print after all input is validated.
    """

    settings: Settings
    model: Model
    seed: int
    epochs: int
    epoch_size: float
    initial: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    files: runs.FileWriters = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    @abc.abstractmethod
    def iterate_batches(self, epoch: int, start: int) -> Iterator[tuple[int, "Batch"]]:
        """Yield `(example_count, batch)` for the batches of `epoch`, from index `start`."""

    @abc.abstractmethod
    def build_summary(self, result: TrainingResult) -> tuple[dict[str, Any], list[str]]:
        """Return the command's output, as a JSON object and as lines."""

    def get_final_files(self, state: "State") -> runs.FileWriters:
        return {}


def train_model(model_name: str, overrides: dict[str, Any], run_options: RunOptions) -> None:
    """Run a training command. `overrides` contains the settings that the user passed."""
    out, resume, overwrite = run_options.out, run_options.resume, run_options.overwrite
    if out is None and (resume or overwrite or run_options.checkpoint_every):
        raise ValueError("--resume, --overwrite and --checkpoint-every need --out DIR.")
    if resume and overwrite:
        raise ValueError("pass --resume or --overwrite, not both.")
    with contextlib.ExitStack() as stack:
        writer = out and stack.enter_context(
            runs.lock_directory(out, resume=resume, overwrite=overwrite)
        )
        resumed = writer.run if writer else None
        settings = _resolve_settings(model_name, overrides, resumed)
        stack.enter_context(options.use_device(run_options.device))
        task = stack.enter_context(models.import_model(model_name).prepare_task(settings, resumed))
        if resumed and not _has_same_data(task.settings, settings):
            raise ValueError(
                f"cannot resume: the data is not what {out} was trained on. Check the "
                "files and their columns, or start a new run, which may --init from a classifier."
            )
        state, position = _initialize_state(task, resumed, overrides.get("epochs"))
        for note in task.notes:
            output.print_note(note)

        # A program's state may contain intentional infinities, as a running minimum does.
        exempt = _find_overflows(state) if model_name == models.PROGRAM else []

        def save_state(state: "State") -> None:
            for name in _find_overflows(state):
                if name not in exempt:
                    raise _make_divergence_error(f"{name} has overflowed", position.step)
            if writer and writer.run:
                writer.save_checkpoint(state, position)
            elif writer:
                writer.create_run(model_name, task.settings, task.files, state, position)

        previous_examples = sum(position.epoch_examples) + position.examples
        save_every = run_options.checkpoint_every
        state, seconds = _run_epochs(
            task, state, position, save_state if writer else None, save_every
        )
        if not (writer and writer.run):
            save_state(state)
        if writer:
            writer.add_files(task.get_final_files(state))
        examples = sum(position.epoch_examples) - previous_examples
        summary, lines = task.build_summary(TrainingResult(state, position, examples, seconds, out))
    summary = {"model": model_name, **summary, "out": out and str(out)}
    output.print_result(summary, lines, run_options.as_json)


def _has_same_data(current: Settings, stored: Settings) -> bool:
    """Compare the checksums that both have. Every run has `data`; some also have `texts`."""
    names = {"data"} | (current.checksums.keys() & stored.checksums.keys())
    return all(current.checksums[name] == stored.checksums.get(name) for name in names)


def _resolve_settings(
    model_name: str, overrides: dict[str, Any], resumed: runs.Run | None
) -> Settings:
    settings_type = models.MODELS[model_name].settings
    if not resumed:
        return settings_type(**overrides)
    if resumed.model != model_name:
        raise ValueError(f"{resumed.path} is a run of {resumed.model}, not of {model_name}.")
    resumed.load_checkpoint(lambda name: False)  # Fails before the data is read.
    resumed.verify_settings()
    stored = resumed.parse_settings(settings_type)
    for name in overrides.keys() & settings_type.FIXED:
        if overrides[name] != getattr(stored, name):
            raise ValueError(
                f"{resumed.path} was trained with {name.replace('_', ' ')} "
                f"{getattr(stored, name)}, and cannot resume with {overrides[name]}."
            )
    return dataclasses.replace(stored, **overrides)


def _initialize_state(
    task: Task, resumed: runs.Run | None, epochs: int | None
) -> tuple["State", Position]:
    import jax

    from rowax._src.program.flat import check_state

    if not resumed:
        is_complete = task.initial.keys() == task.model.state_shapes.keys()
        initialized = {} if is_complete else task.model.init(task.seed)
        return initialized | jax.device_put(task.initial), Position(task.epochs)
    state, position = resumed.load_checkpoint()
    check_state(state, task.model.state_shapes, str(resumed.path / runs.CHECKPOINT), "the model")
    if epochs is not None:
        if epochs < position.epoch + (position.batch > 0):
            raise ValueError(f"{resumed.path} is past epoch {epochs}. --epochs is the total.")
        position.epochs = epochs
    return jax.device_put(state), position


def _run_epochs(
    task: Task,
    state: "State",
    position: Position,
    save_state: Callable[["State"], None] | None,
    save_every: int | None,
) -> tuple["State", list[float]]:
    """Train from `position`, which is advanced in place. Return the state and epoch durations.

    Call `save_state` after each epoch, every `save_every` steps or 5 minutes, and on a signal.
    """
    pending: list[tuple[int, dict[str, Any]]] = []
    seconds, saved_at = [], time.monotonic()

    def collect_metrics() -> None:
        for size, fetches in pending:
            position.add_batch(size, _read_metrics(fetches, position.step + 1))
        pending.clear()
        epochs_done = position.epoch + min(position.examples / task.epoch_size, 1)
        update_progress(epochs_done / position.epochs, format_status())

    def format_status() -> str:
        metrics = output.format_metrics(position.means)
        return f"epoch {position.epoch + 1}/{position.epochs}: {metrics}"

    def is_save_due() -> bool:
        if save_every:
            return (position.step + len(pending)) % save_every == 0
        return time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def save_or_stop() -> None:
        nonlocal saved_at
        if save_state:
            save_state(state)
        saved_at = time.monotonic()
        if signals:
            output.print_note(f"Saved after step {position.step}. To continue, add --resume.")
            raise KeyboardInterrupt

    stop_signals = _STOP_SIGNALS if save_state else ()
    with output.show_progress() as update_progress, _defer_signals(stop_signals) as signals:
        while position.epoch < position.epochs:
            started = time.perf_counter()
            for size, batch in task.iterate_batches(position.epoch, position.batch):
                state, fetches = task.model.step(state, batch)
                pending.append((size, fetches))
                if save_state and (signals or is_save_due()):
                    collect_metrics()
                    save_or_stop()
                elif len(pending) == _STEPS_IN_FLIGHT:
                    collect_metrics()
            collect_metrics()
            line = format_status()
            position.end_epoch()
            save_or_stop()
            output.print_note(line)
            seconds.append(time.perf_counter() - started)
    return state, seconds


def _read_metrics(fetches: dict[str, Any], step: int) -> dict[str, float]:
    metrics = {name: float(x) for name, x in fetches.items() if getattr(x, "ndim", None) == 0}
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise _make_divergence_error(f"the {name} is {value}", step)
    return metrics


def _find_overflows(state: "State") -> list[str]:
    """Return the names of arrays whose squared norm is not finite; such weights cause NaN."""
    arrays = {name: np.asarray(array) for name, array in state.items()}
    floats = {name: x for name, x in arrays.items() if x.dtype.kind not in "biu"}
    with np.errstate(all="ignore"):
        promoted = ((k, x if x.itemsize > 2 else x.astype(np.float32)) for k, x in floats.items())
        return [name for name, x in promoted if not np.isfinite(np.vdot(x, x))]


def _make_divergence_error(cause: str, step: int) -> ValueError:
    return ValueError(f"{cause} at step {step}, so training stopped. Try a lower learning rate.")


@contextlib.contextmanager
def _defer_signals(signal_numbers: Sequence[int]) -> Iterator[list[int]]:
    """Record `signal_numbers` instead of handling them mid-step. A second signal interrupts."""
    received: list[int] = []

    def record_signal(signal_number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(signal_number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for signal_number in signal_numbers if in_main_thread else ():
            previous_handler = signal.signal(signal_number, record_signal)
            stack.callback(signal.signal, signal_number, previous_handler)
        yield received
