"""The registry of models. A new model is one file in this package, and one entry in `MODELS`.

The file is imported only when its model is used, so that `--help` stays fast. It defines:

- `prepare_task(settings, resumed)`: a context manager that reads the data and yields a `Task`.
  `resumed` is the `Run` to continue, or None.
- `generate_predictions(run, texts, top)`: yields each text's result, as a JSON object and lines.

A text classifier gets both from `texts.classifier`, given its nets: see `cnn.py`.
"""

import dataclasses
import importlib
import math
from pathlib import Path
from types import ModuleType
from typing import Annotated, Literal, NamedTuple

from typer import Argument, Option

from rowax._cli import options
from rowax._cli.options import ClassifierSettings, ExampleSettings, Settings, count_option

PROGRAM = "program"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Word2vecSettings(Settings):
    FIXED = ("epochs", "dim", "window", "negatives", "sample", "min_count", "learning_rate", "seed")

    data: Annotated[
        list[str] | None,
        options.files_option("Lines of space-separated words: files, directories, globs."),
    ] = None
    encoding: options.Encoding = None
    epochs: Annotated[int, count_option("Passes over the text.", 0)] = 5
    dim: Annotated[int, count_option("A vector's width.", 1, 8192)] = 100
    window: Annotated[int, count_option("The maximum distance of a context word.", 1, 1000)] = 5
    negatives: Annotated[int, count_option("Negative samples per context word.")] = 5
    sample: Annotated[
        float, Option(metavar="T", help="Subsample words more frequent than this; 0 keeps all.")
    ] = 1e-3
    min_count: Annotated[int, count_option("Omit words that occur fewer times.", 0)] = 5
    learning_rate: options.LearningRate = 0.05
    seed: options.Seed = 0

    def __post_init__(self) -> None:
        if not 0 <= self.sample < math.inf:
            raise ValueError(f"--sample must be zero or a positive number, not {self.sample}.")
        if self.window * self.negatives > 10_000:
            raise ValueError("--window times --negatives may be at most 10,000.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramSettings(ExampleSettings):
    # A `pipe_command` read from `run.json` would execute code that the user did not pass.
    UNSAVED = ("program", "pipe_command", *ExampleSettings.UNSAVED)

    program: Annotated[Path, Argument(metavar="DIR", help="A saved program.")] = dataclasses.field(
        default=Path(), metadata={"required": True}
    )
    data: Annotated[
        list[str] | None, options.files_option("Labelled texts or MultiSlot lines.")
    ] = None
    batch_size: Annotated[
        int | None, count_option("Examples in a step.  [default: data.proto's]")
    ] = None  # type: ignore[assignment]
    data_format: Annotated[
        Literal["text", "multislot"] | None,
        Option("--format", metavar="text|multislot", help="[default: detected from line 1]"),
    ] = None
    pipe_command: Annotated[
        str | None, Option(metavar="COMMAND", help="A shell filter from each file to MultiSlot.")
    ] = None


class ModelSpec(NamedTuple):
    settings: type[Settings]
    help: str


MODELS = {
    "bow": ModelSpec(ClassifierSettings, "A bag-of-words text classifier."),
    "cnn": ModelSpec(ClassifierSettings, "A convolutional text classifier."),
    "word2vec": ModelSpec(Word2vecSettings, "Skip-gram word vectors, with gensim's options."),
    PROGRAM: ModelSpec(ProgramSettings, "Train a saved program, without the model's code."),
}


def import_model(name: str) -> ModuleType:
    if name not in MODELS:
        raise ValueError(f"this rowax has no model {name!r}. Its models are {', '.join(MODELS)}.")
    return importlib.import_module(f"{__name__}.{name}")
