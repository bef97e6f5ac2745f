"""A Paddle model's parameters and its program's variables, in each layout that Paddle saves."""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from jaxtyping import ArrayLike

from rowax._src import atomic
from rowax._src.atomic import StrPath
from rowax._src.containers import Ragged
from rowax._src.formats import Variable
from rowax._src.messages import format_excerpt, format_values
from rowax._src.paddle import records, schema
from rowax._src.paddle.pickles import read_pdparams

_PROGRAM_SUFFIXES, _PARAMS_SUFFIXES = (".json", ".pdmodel"), (".pdiparams", ".pdparams")
_OLD_PROGRAMS, _OLD_PARAMS = ("__model__", "model"), ("__params__", "params")
_LOD_TENSOR, _SELECTED_ROWS = 7, 8
_JSON_DTYPES = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
    **{f"f8{layout}": f"float8_{layout}" for layout in ("e4m3fn", "e5m2")},
    "bool": "bool",
    "ui8": "uint8",
    "bf16": "bfloat16",
}


@dataclasses.dataclass(frozen=True)
class Model:
    """A model's persistable variables, then those that its `feeds` and `fetches` name."""

    variables: list[Variable]
    feeds: list[str]
    fetches: list[str]


def load_params(
    path: StrPath, *, names: Sequence[str] | None = None, keep_order: bool = False
) -> dict[str, np.ndarray]:
    """Read `{variable name: array}` from a model of Paddle 1, 2 or 3.

    A `.pdparams` in which different arrays share a variable name gives its structured names,
    such as `0.weight`, instead.

    Args:
        path: a model directory; a `.pdmodel`, `.json` or `.pdiparams`, or their common stem; or a
            `.pdparams`.
        names: the variables to return; a `.pdparams` also takes its structured names. A combined
            file with no program beside it stores no names: list them all, sorted, which is
            the order in which Paddle and `save_params` write the records.
        keep_order: the records of such a file are in the order of `names`, which is not sorted.

    Example:
        >>> path = Path("net.pdiparams")
        >>> rx.io.paddle.save_params(path, {"w": np.eye(2), "b": np.ones(2)})
        >>> rx.io.paddle.load_params(path, names=["b", "w"])["b"]
        array([1., 1.])
    """
    program, source = _locate_model(Path(path))
    if source.suffix == ".pdparams" and source.is_file():
        return _read_pickled(source, names)
    declared = {v.name: v for v in _read_program(program).variables} if program else {}
    stored = [name for name, variable in declared.items() if variable.persistable]
    if program and names is None and (sparse_names := _find_sparse_variables(program)):
        raise ValueError(
            f"{program} declares the SelectedRows variables {format_values(sparse_names)}. Read "
            "them with load_selected_rows, and pass the dense variables as names=."
        )
    if source.is_dir():
        stored = stored if program else sorted(f.name for f in source.glob("[!.]*"))
        params = {x: _read_variable_file(source, x) for x in _select_names(stored, names, path)}
    elif program:
        params = _read_combined(source, stored)
    elif names is not None:
        _check_order(_select_names(names, names, path), keep_order, source)
        params = _read_combined(source, list(names))
    else:
        raise ValueError(
            f"{source} stores no names. Keep its .pdmodel or .json beside it, or pass names=."
        )
    for name in params.keys() & declared:
        _check_variable(params[name], declared[name], source)
    return {name: params[name] for name in _select_names(params, names, path)}


def save_params(
    path: StrPath,
    params: Mapping[str, ArrayLike],
    *,
    names: Sequence[str] | None = None,
    keep_order: bool = False,
) -> None:
    """Write a combined `.pdiparams` file, with the same bytes as Paddle.

    Args:
        params: `{variable name: array}`.
        names: the variables to write, sorted, as Paddle expects. The default is all.
        keep_order: write the records in the order of `names`, or else of `params`, even if that
            is not sorted. Such a file must be loaded with the same `names` and `keep_order=True`.
    """
    selected = _select_names(params if keep_order else sorted(params), names, "params")
    _check_order(selected, keep_order, path)
    with atomic.open_file(path) as file:
        for name in selected:
            records.write_lod_tensor(file, params[name])


def describe(path: StrPath) -> Model:
    """Return the variables, feeds and fetches of the model at `path`, as for `load_params`."""
    program, _ = _locate_model(Path(path))
    if program:
        return _read_program(program)
    params = load_params(path)
    return Model([Variable(n, x.shape, x.dtype.name, True) for n, x in params.items()], [], [])


def _locate_model(path: Path) -> tuple[Path | None, Path]:
    """Return a model's program, if any, and the file or directory of its parameters."""
    if path.is_dir():
        if program := _find_first_file(path / name for name in _OLD_PROGRAMS):
            return program, _find_first_file(path / name for name in _OLD_PARAMS) or path
        suffixes = (".pdmodel", *_PARAMS_SUFFIXES)
        stems = sorted({file.stem for file in path.iterdir() if file.suffix in suffixes})
        if len(stems) > 1:
            raise ValueError(f"{path} contains several models ({format_values(stems)}). Name one.")
        if not any(path.glob("[!.]*")):
            raise ValueError(f"{path} is empty, and so is not a Paddle model.")
        return _locate_pair(path / stems[0], None) if stems else (None, path)
    if path.name in _OLD_PROGRAMS + _OLD_PARAMS and path.exists():
        program, source = _locate_model(path.parent)
        return (program, source) if program else (None, path)
    if path.suffix in _PROGRAM_SUFFIXES + _PARAMS_SUFFIXES and path.exists():
        is_pickle = path.suffix == ".pdparams"
        return (None, path) if is_pickle else _locate_pair(path.with_suffix(""), path)
    return (None, path) if path.exists() else _locate_pair(path, None)


def _locate_pair(stem: Path, explicit: Path | None) -> tuple[Path | None, Path]:
    program, params = (
        explicit
        if explicit and explicit.suffix in suffixes
        else _find_first_file(Path(f"{stem}{s}") for s in suffixes)
        for suffixes in (_PROGRAM_SUFFIXES, _PARAMS_SUFFIXES)
    )
    if not program and not params:
        raise FileNotFoundError(f"{stem}: no such Paddle model, file or directory.")
    return program, params or Path(f"{stem}.pdiparams")


def _find_first_file(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _select_names(valid: Collection[str], names: Sequence[str] | None, source: object) -> list[str]:
    if names is None:
        return list(valid)
    if isinstance(names, str) or len(set(names)) < len(names):
        raise ValueError(f"names must be a list of distinct names, not {format_excerpt(names)}.")
    if missing := set(names).difference(valid):
        raise ValueError(
            f"{source} has no variable {format_values(sorted(missing))}. It has "
            f"{format_values(sorted(valid))}."
        )
    return list(names)


def _check_order(names: list[str], keep_order: bool, path: StrPath) -> None:
    if not keep_order and names != sorted(names):
        raise ValueError(
            f"{path}: names is not sorted ({format_values(names)}). A combined file stores no "
            "names, and its records are sorted by name, so arrays would be swapped. Pass "
            "sorted(names), or keep_order=True for a file whose records are in the order of names."
        )


def _find_sparse_variables(program_path: Path) -> list[str]:
    """Return the names of the persistable SelectedRows, which only a ProgramDesc can declare."""
    if (data := program_path.read_bytes())[:1] == b"{":
        return []
    program = schema.make_message("ProgramDesc")
    program.ParseFromString(data)
    variables = (var for var in program.blocks[0].vars if var.type.kind == _SELECTED_ROWS)
    return [var.name.decode(errors="replace") for var in variables if var.persistable]


def _read_pickled(path: Path, names: Sequence[str] | None) -> dict[str, np.ndarray]:
    """Key the arrays by variable name, unless those conflict. `names` accepts either key."""
    arrays, variable_names = read_pdparams(path)
    by_variable: dict[str, np.ndarray] = {}
    duplicates = set()
    for key, array in arrays.items():
        name = variable_names.get(key, key)
        first = by_variable.setdefault(name, array)
        if first is not array and not np.array_equal(first, array):
            duplicates.add(name)
    if names is None:
        return arrays if duplicates else by_variable
    if ambiguous := duplicates.intersection(names).difference(arrays):
        raise ValueError(
            f"{path} has several arrays named {format_values(sorted(ambiguous))}. Ask for their "
            "structured names: "
            f"{format_values(k for k, v in variable_names.items() if v in ambiguous)}."
        )
    params = by_variable | arrays
    return {name: params[name] for name in _select_names(params, names, path)}


def _read_variable_file(directory: Path, name: str) -> np.ndarray:
    if Path(name).is_absolute() or ".." in Path(name).parts or not name.isprintable():
        raise ValueError(f"{directory}: {format_excerpt(name)} names no file in the directory.")
    if not (directory / name).is_file():
        raise FileNotFoundError(f"{directory} has no file for the variable {format_excerpt(name)}.")
    return _get_values(records.load_lod_tensor(directory / name))


def _read_combined(path: Path, names: list[str]) -> dict[str, np.ndarray]:
    params: dict[str, np.ndarray] = {}
    with records.open_reader(path, "parameter") as reader:
        for count, name in enumerate(names):
            if not reader.remaining:
                raise ValueError(
                    f"it ends after {count} of {len(names)} records, so {format_excerpt(name)} is "
                    "missing"
                )
            try:
                params[name] = _get_values(reader.read_lod_tensor())
            except ValueError as error:
                raise ValueError(f"in the record for {format_excerpt(name)}, {error}") from None
        if reader.remaining:
            raise ValueError(
                f"it contains more than the {len(names)} records expected ({reader.remaining} "
                "bytes more)"
            )
    return params


def _get_values(tensor: Ragged | np.ndarray) -> np.ndarray:
    return tensor.innermost.values if isinstance(tensor, Ragged) else tensor


def _check_variable(array: np.ndarray, variable: Variable, source: Path) -> None:
    sizes = zip(variable.shape, array.shape, strict=False)
    same_shape = array.ndim == len(variable.shape) and all(a in (b, -1) for a, b in sizes)
    if not same_shape or array.dtype.name != variable.dtype:
        raise ValueError(
            f"{source} does not match its program: {format_excerpt(variable.name)} is "
            f"{array.dtype}{list(array.shape)}, not {variable.dtype}{list(variable.shape)}."
        )


def _read_program(path: Path) -> Model:
    """Read a `.json` of Paddle 3, or the ProgramDesc of Paddle 1 and 2."""
    data = path.read_bytes()
    try:
        variables, feeds, fetches = _from_json(data) if data[:1] == b"{" else _from_proto(data)
    except (DecodeError, ValueError, LookupError, TypeError, RecursionError) as error:
        reason = format_excerpt(f"{type(error).__name__}: {error}", 120)
        raise ValueError(f"{path} is not a Paddle program, or is corrupt ({reason}).") from None
    stored = sorted((v for v in variables.values() if v.persistable), key=lambda v: v.name)
    named = [variables[name] for name in feeds + fetches if name in variables]
    return Model(list(dict.fromkeys(stored + named)), feeds, fetches)


def _from_proto(data: bytes) -> tuple[dict[str, Variable], list[str], list[str]]:
    program = schema.make_message("ProgramDesc")
    program.ParseFromString(data)
    block, variables = program.blocks[0], {}
    for var in block.vars:
        if var.type.kind == _LOD_TENSOR:
            name, desc = var.name.decode(), var.type.lod_tensor
            shape, dtype = tuple(desc.tensor.dims), schema.DTYPES[desc.tensor.dtype]
            variables[name] = Variable(name, shape, dtype, var.persistable, desc.lod_level)

    ops = sorted(block.ops, key=lambda op: [a.integer for a in op.attrs if a.name == b"col"])
    feeds = [op.outputs[0].names[0].decode() for op in ops if op.type == b"feed"]
    return variables, feeds, [op.inputs[0].names[0].decode() for op in ops if op.type == b"fetch"]


def _from_json(data: bytes) -> tuple[dict[str, Variable], list[str], list[str]]:
    variables: dict[str, Variable] = {}
    names: dict[str, list[str]] = {"1.data": [], "1.fetch": []}
    for op in json.loads(data)["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":
            name, result = str(op["A"][3]), op["O"]
            if not op.get("OA", [True])[0]:  # Not persistable, as an LSTM's dropout state.
                continue
        elif op["#"] in names:
            name, result = str({a["N"]: a["AT"] for a in op["A"]}["name"]["D"]), op["O"][0]
            names[op["#"]].append(name)
        else:
            continue
        element_type, shape, *_ = result["TT"]["D"]
        dtype = _JSON_DTYPES[str(element_type["#"]).removeprefix("0.t_")]
        variables[name] = Variable(name, tuple(map(int.__index__, shape)), dtype, op["#"] == "p")
    return variables, names["1.data"], names["1.fetch"]
