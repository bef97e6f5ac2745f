"""Reading labelled texts, and training on in-memory examples."""

import dataclasses
import itertools
import math
import shlex
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int32

from rowax._cli import output
from rowax._cli.options import IMDB, ExampleSettings
from rowax._cli.training import Model, Task, TrainingResult
from rowax._src.data import files, labelled, samples
from rowax._src.data.examples import Examples
from rowax._src.data.tokens import compute_offsets
from rowax._src.formats import Variable
from rowax._src.messages import format_values

if TYPE_CHECKING:
    import scipy.sparse

    from rowax._src.containers import Ragged
    from rowax._src.program.flat import Batch, State

WORDS, LABEL = "words", "label"
FEEDS = (Variable(WORDS, (-1,), "int32", lod_level=1), Variable(LABEL, (-1, 1), "int32"))
FETCHES = (Variable("accuracy", (), "float32"), Variable("loss", (), "float32"))
_SAMPLE_SIZES = (2000, 500)
# Small data gets more epochs, to reach this many steps per bit of label entropy.
_STEPS_PER_BIT, _MAX_DEFAULT_EPOCHS = 150, 30

Probabilities = Float[np.ndarray, "B C"]


@dataclasses.dataclass(frozen=True)
class EncodedTexts:
    """The concatenated ids of B texts: a `Ragged` that does not import JAX."""

    ids: Int32[np.ndarray, " N"]
    lengths: Int32[np.ndarray, " B"]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def offsets(self) -> Int32[np.ndarray, " B+1"]:
        return compute_offsets(self.lengths)

    def to_ragged(self) -> "Ragged":
        from rowax._src.containers import Ragged

        return Ragged.from_lengths(self.ids, self.lengths)

    def to_matrix(
        self, vocab_size: int, weights: Float[np.ndarray, " V"] | None = None
    ) -> "scipy.sparse.csr_array":
        """Return the `[B, V]` count of each id in each text, multiplied by `weights` if passed."""
        import scipy.sparse

        values = np.ones(len(self.ids), np.float32) if weights is None else weights[self.ids]
        return scipy.sparse.csr_array((values, self.ids, self.offsets), (len(self), vocab_size))


def read_examples(settings: ExampleSettings) -> tuple[Examples, Examples | None, list[str]]:
    """Return the training examples, the test examples if any, and notes that describe them."""

    def read_paths(paths: Sequence[Any]) -> Examples:
        names = ("text_column", "label_column", "encoding", "delimiter", "header")
        examples = labelled.read_labelled(paths, **{x: getattr(settings, x) for x in names})
        notes.append(f"Read {examples.describe()}.")
        return examples

    notes: list[str] = []
    if not settings.data:
        notes.append("No --data given: training on a small synthetic sample.")
        train, test = (samples.synthetic_reviews(n, seed=s) for s, n in enumerate(_SAMPLE_SIZES))
        return train, read_paths(settings.test) if settings.test else test, notes
    if settings.data == [IMDB]:
        train_path, test_path = samples.download_imdb()
        return read_paths([train_path]), read_paths(settings.test or [test_path]), notes
    paths, held_out = _split_test_paths(settings)
    splits = [split for path in paths if (split := labelled.find_test_split(path))]
    test_paths = settings.test or held_out or splits
    if held_out:
        notes.append(f"Not training on the test data in {format_values(held_out)}.")
    return read_paths(paths), read_paths(test_paths) if test_paths else None, notes


def _split_test_paths(settings: ExampleSettings) -> tuple[list[Path], list[Path]]:
    """Split the `--data` paths into training paths and test paths that a glob also matched."""
    paths = files.expand_paths(settings.data or ())
    test_paths = files.expand_paths(settings.test) if settings.test else []
    excluded = {path.resolve() for path in test_paths}
    if "train" in map(labelled.get_split_name, paths):
        excluded |= {path.resolve() for path in paths if labelled.get_split_name(path) == "test"}
    train_paths = [path for path in paths if path.resolve() not in excluded]
    if not (train_paths and settings.hold_out_test):
        return paths, []
    return train_paths, [path for path in paths if path.resolve() in excluded]


def get_output_labels(class_count: int, examples: Examples | None) -> list[str]:
    """Return the label of each of an existing model's `class_count` outputs."""
    index_labels = [str(index) for index in range(class_count)]
    classes = examples.classes() if examples else []
    if set(classes) <= set(index_labels):
        return index_labels
    if len(classes) != class_count:
        raise ValueError(f"the data has {len(classes)} classes, but the model has {class_count}.")
    return classes


class Batches:
    """A `Batcher` with named columns. If `seed` is None, the examples are not shuffled."""

    def __init__(self, columns: "Batch", batch_size: int, seed: int | None = None) -> None:
        from rowax._src.data.batcher import Batcher

        self.columns = columns
        self._batcher = Batcher(
            *columns.values(), batch_size=batch_size, seed=seed or 0, shuffle=seed is not None
        )
        self.num_examples = self._batcher.num_examples

    def __len__(self) -> int:
        return len(self._batcher)

    def iterate_epoch(self, epoch: int, start: int = 0) -> Iterator["Batch"]:
        batcher, last = self._batcher, len(self) - 1
        batches: Iterator[Any]
        if batcher.shuffle:
            # The short batch goes first. As the final step, its noise costs up to three points
            # of accuracy on IMDB.
            skipped = max(start - 1, 0)
            full = itertools.islice(batcher.epoch(epoch, start=skipped), last - skipped)
            batches = itertools.chain(() if start else batcher.epoch(epoch, start=last), full)
        else:
            batches = batcher.epoch(epoch, start=start)
        for batch in batches:
            yield dict(zip(self.columns, batch if len(self.columns) > 1 else [batch], strict=True))


def predict_in_batches(
    model: Model, state: "State", words: "Ragged", batch_size: int
) -> Probabilities:
    batches = Batches({WORDS: words}, batch_size).iterate_epoch(0)
    return np.concatenate([model.predict(state, batch)["probabilities"] for batch in batches])


@dataclasses.dataclass(kw_only=True)
class ExampleTask(Task):
    """Trains on shuffled batches of examples.

    Attributes:
        vocab_size: None unless the examples are texts.
        test_labels, predict_test: any test examples' labels, and a state's probabilities for them.
        transform_batch: applied to each batch before the step.
    """

    settings: ExampleSettings
    train: Batches
    vocab_size: int | None
    test_labels: Int32[np.ndarray, " B"] | None
    predict_test: Callable[["State"], Probabilities]
    transform_batch: Callable[["Batch"], "Batch"] = dict

    @classmethod
    def from_columns(
        cls, settings: ExampleSettings, columns: "Batch", **fields: Any
    ) -> "ExampleTask":
        import jax

        crc = 0
        for leaf in jax.tree.leaves(columns):
            crc = zlib.crc32(np.ascontiguousarray(leaf).data, crc)
        train = Batches(columns, settings.batch_size, settings.seed if settings.shuffle else None)
        steps = _STEPS_PER_BIT * math.log2(max(len(settings.labels), 2))
        epochs = min(math.ceil(steps / len(train)), _MAX_DEFAULT_EPOCHS)
        return cls(
            settings=dataclasses.replace(settings, checksums=settings.checksums | {"data": crc}),
            train=train,
            seed=settings.seed,
            epochs=epochs if settings.epochs is None else settings.epochs,
            epoch_size=train.num_examples,
            **fields,
        )

    def iterate_batches(self, epoch: int, start: int) -> Iterator[tuple[int, "Batch"]]:
        for batch in self.train.iterate_epoch(epoch, start):
            yield len(next(iter(batch.values()))), self.transform_batch(batch)

    def build_summary(self, result: TrainingResult) -> tuple[dict[str, Any], list[str]]:
        settings, position, seconds = self.settings, result.position, sum(result.epoch_seconds)
        last = position.history[-1] if position.history else {}
        test_count, scores = 0, {}
        if self.test_labels is not None:
            test_count = len(self.test_labels)
            scores = _compute_scores(self.predict_test(result.state), self.test_labels)
        speed = result.examples / seconds if seconds else 0
        summary = {
            "synthetic": not settings.data,
            "train_examples": self.train.num_examples,
            "test_examples": test_count,
            "vocab_size": self.vocab_size,
            "labels": settings.labels,
            "epochs": position.epoch,
            "steps": position.step,
            "train_loss": last.get("loss"),
            "train_accuracy": last.get("accuracy"),
            "test_loss": scores.get("loss"),
            "test_accuracy": scores.get("accuracy"),
            "history": position.history,
            "seconds": seconds,
            "examples_per_second": speed,
        }
        noun = "examples" if settings.data else "synthetic examples"
        rows = {"data": f"{self.train.num_examples:,} {noun}"}
        if position.history:
            rows["train"] = f"{output.format_metrics(last)} in epoch {position.epoch}"
        if self.vocab_size:
            rows["data"] += f", {len(settings.labels)} classes, vocabulary of {self.vocab_size:,}"
            rows["test"] = "none; pass --test FILE to measure accuracy on other examples"
        if test_count:
            rows["test"] = f"{output.format_metrics(scores)} on {test_count:,} examples"
        if speed:
            rows["speed"] = f"{speed:,.0f} examples/s; {seconds:.1f} s, with compiling and saving"
        rows["saved"] = "nothing; pass --out DIR to keep the model"
        if result.out:
            rows["saved"] = directory = shlex.quote(str(result.out))
            if self.vocab_size:
                rows["saved"] += f'; try: rowax predict {directory} "some text"'
        return summary, output.format_table(list(rows.items()))


def _compute_scores(predicted: Probabilities, labels: Int32[np.ndarray, " B"]) -> dict[str, float]:
    label_probabilities = predicted[np.arange(len(labels)), labels]
    loss = -np.log(np.maximum(label_probabilities, np.finfo(np.float32).tiny)).mean()
    return {"loss": float(loss), "accuracy": float(np.mean(predicted.argmax(1) == labels))}
