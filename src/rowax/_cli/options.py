"""The options that commands share, and the settings that a run records."""

import contextlib
import dataclasses
import glob
import math
import os
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import typer
from typer import Option

IMDB = "imdb"


def check_positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter(f"{value} is not a positive number.")
    return value


def check_paths(paths: list[str] | None) -> list[str] | None:
    """Reject a missing path before the slow imports of the libraries that read data."""
    for path in paths or ():
        name = os.path.expanduser(path)
        if path != IMDB and not os.path.exists(name) and not glob.has_magic(name):
            raise FileNotFoundError(f"{path}: no such file or directory.")
    return paths


def files_option(description: str) -> Any:
    return Option(metavar="FILES", callback=check_paths, help=description)


def count_option(description: str, minimum: int = 1, maximum: int | None = None) -> Any:
    return Option(min=minimum, max=maximum, metavar="N", help=description)


BatchSize = Annotated[int, count_option("Examples in a step.")]
LearningRate = Annotated[float, Option(callback=check_positive, metavar="RATE", help="Step size.")]
Seed = Annotated[int, count_option("Seeds the initial weights and the shuffling.", 0, 2**32 - 1)]
Encoding = Annotated[str | None, Option(metavar="NAME", help="E.g. gb18030.  [default: detected]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace rowax's previous output in --out.")]
Device = Annotated[
    Literal["cpu", "gpu", "tpu"] | None,
    Option(metavar="cpu|gpu|tpu", help="The device type.  [default: JAX's default]"),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of every training command that do not affect the trained model."""

    out: Annotated[Path | None, Option(metavar="DIR", help="A new or empty directory.")] = None
    overwrite: Overwrite = False
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False
    checkpoint_every: Annotated[
        int | None, count_option("Save every N steps too.  [default: every 5 minutes]")
    ] = None
    device: Device = None
    as_json: Json = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """What `run.json` records of a model. Each field with a Typer annotation is an option."""

    FIXED: ClassVar[tuple[str, ...]] = ()
    """The options that `--resume` may not change."""
    UNSAVED: ClassVar[tuple[str, ...]] = ()
    """The options that `run.json` omits."""
    VERSION_1: ClassVar[dict[str, Any]] = {}
    """The values that format 1 implies for fields that it did not store."""

    data: list[str] | None = None
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExampleSettings(Settings):
    """The settings of a model that learns from shuffled batches of examples."""

    FIXED = ("batch_size", "seed", "shuffle", *Settings.FIXED)
    UNSAVED = ("epochs", *Settings.UNSAVED)
    VERSION_1: ClassVar[dict[str, Any]] = {"skip_unknown": False, "hold_out_test": False}

    test: Annotated[list[str] | None, files_option("Examples to evaluate on at the end.")] = None
    text_column: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="The text column's name or 1-based index. Repeat to join."),
    ] = None
    label_column: Annotated[
        str | None, Option(metavar="COLUMN", help="The label column's name or 1-based index.")
    ] = None
    encoding: Encoding = None
    delimiter: Annotated[
        str | None, Option(metavar="CHAR", help="The column separator: a character, tab or space.")
    ] = None
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row names the columns.")
    ] = None
    epochs: Annotated[
        int | None, count_option("Passes over the data.  [default: more for small data]", 0)
    ] = None
    seed: Seed = 0
    shuffle: Annotated[bool, Option("--shuffle/--no-shuffle", help="Reorder each epoch.")] = True
    batch_size: BatchSize = 128
    labels: list[str] = dataclasses.field(default_factory=list)
    skip_unknown: bool = True
    hold_out_test: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierSettings(ExampleSettings):
    """The settings of a text classifier. `sizes` are its net's arguments."""

    FIXED = ("learning_rate", "min_count", "net", "ngrams", "tokens", *ExampleSettings.FIXED)
    UNSAVED = ("vocab", "init", *ExampleSettings.UNSAVED)
    VERSION_1 = ExampleSettings.VERSION_1 | {"net": "paddle", "ngrams": 1, "tokens": "paddle"}

    data: Annotated[
        list[str] | None,
        files_option(
            "Labelled texts: files, directories or globs; 'imdb' downloads the IMDB reviews.  "
            "[default: a synthetic sample]"
        ),
    ] = None
    learning_rate: LearningRate = 0.01
    net: Annotated[
        str | None,
        Option(
            metavar="linear|paddle",
            help="Paddle's net, or for bow a linear one.  [default: linear; with --vocab, paddle]",
        ),
    ] = None
    ngrams: Annotated[
        int | None, count_option("Longest n-gram.  [default: 2 for the linear net, else 1]", 1, 5)
    ] = None
    tokens: Annotated[
        Literal["unicode", "paddle"] | None,
        Option(metavar="unicode|paddle", help="Tokenizer.  [default: unicode, or that of --vocab]"),
    ] = None
    min_count: Annotated[int, count_option("Omit words that occur fewer times.")] = 1
    vocab: Annotated[
        Path | None,
        Option(metavar="FILE", help="One word per line.  [default: the training data's words]"),
    ] = None
    init: Annotated[
        Path | None,
        Option(metavar="PATH", help="Start from an earlier run, or a Paddle model with --vocab."),
    ] = None
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)


def use_device(device: str | None) -> contextlib.AbstractContextManager[object]:
    """Return a context in which JAX computes on the first device of the platform `device`."""
    if device is None:
        return contextlib.nullcontext()
    import jax

    try:
        return jax.default_device(jax.local_devices(backend=device)[0])
    except RuntimeError as error:
        extra = {"gpu": "cuda"}.get(device, device)
        raise ValueError(
            f"--device {device}: JAX finds no {device.upper()} here. Omit --device, or, if "
            f"the machine has one, install its support with: pip install 'rowax[{extra}]'"
        ) from error
