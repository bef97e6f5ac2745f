"""`rowax inspect`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from rowax._cli import models, options, output

Description = dict[str, Any]
_LISTS = ("variables", "feeds", "fetches", "predict_feeds", "predict_fetches")
_JSON_ONLY = ("checksums", "history", "totals", "examples", "epoch_examples")


def inspect(
    path: Annotated[Path, Argument(metavar="PATH", help="A program, a run or a Paddle model.")],
    as_json: options.Json = False,
) -> None:
    """Describe a program, a run or a Paddle model."""
    from rowax._cli import runs
    from rowax._src.program import manifest

    directory = path.parent if path.name in (manifest.FILE, runs.FILE, runs.CHECKPOINT) else path
    if (directory / runs.FILE).exists():
        description = _describe_run(directory)
    elif (directory / manifest.FILE).exists():
        description = _describe_program(directory)
    else:
        description = _describe_paddle_model(path)
    output.print_result(description, _format_description(description), as_json)


def _describe_program(path: Path) -> Description:
    from rowax._src.program.manifest import read_manifest

    fields = dataclasses.asdict(read_manifest(path))
    return {"kind": "program"} | fields.pop("metadata") | fields


def _describe_run(path: Path) -> Description:
    from rowax._cli import runs
    from rowax._cli.texts.datasets import FEEDS, FETCHES
    from rowax._src.formats import Variable

    run = runs.read_run(path)
    description = {"kind": "run", "model": run.model} | run.settings
    if not run.has_checkpoint:
        return description
    state, position = run.load_checkpoint()
    variables = [Variable(name, x.shape, x.dtype.name, True) for name, x in state.items()]
    lists: Description = {"variables": variables}
    if "labels" in run.settings:
        lists |= {"feeds": FEEDS, "fetches": FETCHES}
    description |= dataclasses.asdict(position)
    description |= {key: list(map(dataclasses.asdict, lists[key])) for key in lists}
    if run.model == models.PROGRAM:
        program = _describe_program(path / models.PROGRAM)
        description |= {key: program.get(key) for key in ("learning_rate", *_LISTS)}
    return description


def _describe_paddle_model(path: Path) -> Description:
    from rowax.io import paddle

    model = paddle.describe(path)
    variables = {variable.name: dataclasses.asdict(variable) for variable in model.variables}
    return {
        "kind": "Paddle model",
        "variables": list(variables.values()),
        "feeds": [variables[name] for name in model.feeds if name in variables],
        "fetches": [variables[name] for name in model.fetches if name in variables],
    }


def _format_description(description: Description) -> list[str]:
    properties = [
        (key.replace("_", " "), _format_value(value))
        for key, value in description.items()
        if key not in _LISTS + _JSON_ONLY and "checksum" not in key and value not in (None, [], {})
    ]
    lines = output.format_table(properties)
    for key in filter(description.get, _LISTS):
        rows = list(map(_format_variable, description[key]))
        lines += ["", key.replace("_", " "), *output.format_table(rows, indent="  ")]
    return lines


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _format_variable(variable: Description) -> list[Any]:
    flags = ["persistable"] * variable["persistable"] + ["ragged"] * variable["lod_level"]
    return [variable["name"], list(variable["shape"]), variable["dtype"], " ".join(flags)]
