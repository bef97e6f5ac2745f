"""The commands, and the conversion of exceptions to one error line and an exit status."""

import dataclasses
import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer
import typer.core
from typer import Argument, Option

import rowax
from rowax._cli import inspecting, models, options, output, process
from rowax._cli.options import ClassifierSettings, RunOptions
from rowax._src.messages import escape_controls, format_flags

_VARIADIC_OPTIONS = ("--data", "--test")
_INTERRUPTED = 130
_CLASSIFIERS = [name for name, x in models.MODELS.items() if x.settings is ClassifierSettings]


def _build_training_command(model: str) -> Callable[..., None]:
    """Build a command whose options are the fields of the model's settings and `RunOptions`."""
    settings, common = map(dataclasses.fields, (models.MODELS[model].settings, RunOptions))

    def run_command(context: typer.Context, **values: Any) -> None:
        from rowax._cli import training

        run_options = RunOptions(**{field.name: values.pop(field.name) for field in common})
        sources = {name: context.get_parameter_source(name) for name in values}
        overrides = {name: values[name] for name, x in sources.items() if x and x.name != "DEFAULT"}
        training.train_model(model, overrides, run_options)

    make_parameter = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [make_parameter("context", annotation=typer.Context)]
    for field in (*settings, *common):
        if get_origin(field.type) is Annotated:
            default = inspect.Parameter.empty if field.metadata.get("required") else field.default
            parameter = make_parameter(field.name, default=default, annotation=field.type)
            parameters.append(parameter)
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def predict(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run, as saved by --out.")],
    texts: Annotated[
        list[str] | None,
        Argument(metavar="[TEXT]...", help="Texts or words.  [default: the lines of stdin]"),
    ] = None,
    top: Annotated[
        int | None, options.count_option("Results per input.  [default: 1 label, or 10 words]")
    ] = None,
    encoding: options.Encoding = None,
    device: options.Device = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON line per input.")] = False,
) -> None:
    """Predict a text's label, or a word's nearest words."""
    from rowax._cli import runs
    from rowax._src.data.files import read_lines

    run = runs.read_run(directory)
    if not texts and sys.stdin.isatty():
        raise ValueError('nothing to predict. Pass a text, as in: rowax predict DIR "some text"')
    inputs = iter(texts) if texts else read_lines(sys.stdin.buffer, encoding=encoding)
    with options.use_device(device):
        for summary, lines in models.import_model(run.model).generate_predictions(run, inputs, top):
            output.print_result(summary, lines, as_json)


def export(
    model: Annotated[str, Argument(metavar="MODEL", help=f"{' or '.join(_CLASSIFIERS)}.")],
    vocab: Annotated[Path, Option(metavar="FILE", help="One word per line.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty output directory.")],
    classes: Annotated[int, options.count_option("The number of labels.", 2)] = 2,
    batch_size: options.BatchSize = ClassifierSettings.batch_size,
    learning_rate: options.LearningRate = ClassifierSettings.learning_rate,
    overwrite: options.Overwrite = False,
) -> None:
    """Save an untrained classifier as a program."""
    if model not in _CLASSIFIERS:
        raise typer.BadParameter(f"{model!r} is not one of {', '.join(_CLASSIFIERS)}.")
    settings = ClassifierSettings(vocab=vocab, batch_size=batch_size, learning_rate=learning_rate)
    models.import_model(models.PROGRAM).export_classifier(model, settings, classes, out, overwrite)
    directory = shlex.quote(str(out))
    print(escape_controls(f"Saved {directory}; train it with: rowax run {directory} --data FILES"))


class _ModelGroup(typer.core.TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands:
            ctx.fail(f"unknown model {args[0]!r}. The models are {', '.join(self.commands)}.")
        return super().resolve_command(ctx, args)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rowax {rowax.__version__}")
        raise typer.Exit


def _handle_root_options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Train text models with sparse embedding updates.

    Start with: rowax train bow
    """


def _build_app() -> typer.Typer:
    train = typer.Typer(cls=_ModelGroup, no_args_is_help=True, subcommand_metavar="MODEL ...")
    app = typer.Typer(
        callback=_handle_root_options,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name, model in models.MODELS.items():
        group, command_name = (app, "run") if name == models.PROGRAM else (train, name)
        group.command(command_name, help=model.help)(_build_training_command(name))
    names = ", ".join(name for name in models.MODELS if name != models.PROGRAM)
    app.add_typer(train, name="train", help=f"Train a model: {names}.")
    for function in (predict, export, inspecting.inspect):
        app.command()(function)
    return app


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. ROWAX_TRACEBACK=1 shows tracebacks.

    If `args` is passed, the process belongs to the caller, and its settings are not changed.
    """
    if args is None:
        process.configure_process()
    arguments = _repeat_flags(sys.argv[1:] if args is None else args)
    try:
        command = typer.main.get_command(_build_app())
        status = command(arguments, "rowax", standalone_mode=False) or 0
    except typer.TyperException as error:
        if error.format_message().startswith("Usage:"):
            print(error.format_message(), file=sys.stderr)
        else:
            output.print_error(error.format_message())
        return error.exit_code
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("ROWAX_TRACEBACK"):
            raise
        output.print_error(_format_error(error))
        return 1
    if status == _INTERRUPTED:
        output.print_note("Interrupted.")
    return status


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return format_flags(str(error)) or type(error).__name__


def _repeat_flags(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--data a b`, the shell's expansion of a glob, as `--data a --data b`."""
    if arguments[:1] == ["run"] and "".join(arguments[1:2]).startswith("-"):
        return list(arguments)  # The positional DIR follows, and must not be parsed as data.
    expanded: list[str] = []
    for argument in arguments:
        if not argument.startswith("-") and len(expanded) > 1 and expanded[-2] in _VARIADIC_OPTIONS:
            expanded.append(expanded[-2])
        expanded.append(argument)
    return expanded
