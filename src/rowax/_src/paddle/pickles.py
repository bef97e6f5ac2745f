"""`.pdparams`, a pickle, read by an unpickler that admits only NumPy arrays.

`pickle.Unpickler` trusts sizes and memo indices even when `find_class` is restricted, and NumPy's
own `__setstate__` trusts its state. So `pickletools` parses, and nothing from the file is called.
"""

import dataclasses
import itertools
import pickletools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from rowax._src.messages import format_excerpt

_NAME_TABLE, _SLICE_TABLE = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_GLOBALS = {
    "numpy ndarray",
    "numpy dtype",
    "numpy.core.multiarray _reconstruct",
    "numpy._core.multiarray _reconstruct",
    "numpy.core.multiarray scalar",
    "numpy._core.multiarray scalar",
    "collections OrderedDict",
    "builtins tuple",
    "__builtin__ tuple",
    "_codecs encode",  # Protocol 2 serializes bytes with this and the next.
    "__builtin__ bytes",
}
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)
_LITERAL = re.compile(r"(SHORT_)?BIN(INT|FLOAT|UNICODE|BYTES|STRING)\d?|LONG1")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERAND_COUNTS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


@dataclasses.dataclass(repr=False, eq=False)
class _Call:
    """A function call in the pickle, which is recorded and never executed."""

    arguments: Any
    state: Any = None


def read_pdparams(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the arrays by structured name, and the variable names of those that have one.

    The keys of nested dicts are joined by `/`, without their common prefix.
    """
    data = path.read_bytes()
    try:
        stored = _parse_pickle(data)
        entries = list(_iterate_arrays(stored, (), set())) if isinstance(stored, dict) else []
        if not entries:
            raise ValueError("it contains no dict of arrays")
    except _PARSE_ERRORS as error:
        raise ValueError(
            f"{path} is not a dict of NumPy arrays, or is corrupt ({format_excerpt(error, 120)})."
        ) from None
    levels = zip(*(keys[:-1] for keys, _, _ in entries), strict=False)
    prefix_length = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    arrays = {"/".join(keys[prefix_length:]): array for keys, _, array in entries}
    return arrays, {"/".join(keys[prefix_length:]): name for keys, name, _ in entries if name}


def _iterate_arrays(
    stored: dict[str, Any], keys: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], str | None, np.ndarray]]:
    """Yield the keys, variable name and value of each array. Scalars are omitted."""
    seen.add(id(stored))
    names = {key: str.__str__(name) for key, name in stored.pop(_NAME_TABLE, {}).items()}
    for key, slicing in stored.pop(_SLICE_TABLE, {}).items():
        parts = [_to_array(key, stored.pop(part), key in names) for part in slicing["slices"]]
        yield (*keys, key), names.get(key), np.concatenate(parts).reshape(slicing["OriginShape"])
    for key, value in stored.items():
        match value:
            case _Call() if value.state is not None:
                yield (*keys, key), names.get(key), _to_array(key, value, key in names)
            case tuple([str(name), _Call() as call]):  # A tensor inside another object.
                yield (*keys, key), name, _to_array(key, call, True)
            case dict() | list() | tuple() if id(value) not in seen:
                seen.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from _iterate_arrays({str(k): v for k, v in items}, (*keys, key), seen)


def _parse_pickle(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if _LITERAL.fullmatch(name) or name in _CONSTANTS:
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_DICT", "EMPTY_LIST"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name == "MARK":
            marks.append(len(stack))
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(argument or " ".join([stack.pop(-2), stack.pop()]))
            if stack[-1] not in _GLOBALS:
                raise ValueError(f"it imports {stack[-1].replace(' ', '.')}, which is not allowed")
        elif name == "REDUCE":
            arguments, function = stack.pop(), stack.pop()
            stack.append(_emulate_call(function, arguments))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name.startswith(("TUPLE", "APPEND", "SETITEM")):
            start = len(stack) - _OPERAND_COUNTS[name] if name in _OPERAND_COUNTS else marks.pop()
            items, stack[start:] = stack[start:], []
            if name.startswith("TUPLE"):
                stack.append(tuple(items))
            elif name.startswith("APPEND"):
                stack[-1].extend(items)
            else:
                stack[-1].update(zip(map(_to_key, items[::2]), items[1::2], strict=True))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"it uses the opcode {name}, which is not allowed")
    (result,) = stack
    return result


def _emulate_call(function: str, arguments: tuple[Any, ...]) -> Any:
    """Return a placeholder for `function(*arguments)`."""
    match function.rpartition(" ")[2]:
        case "OrderedDict":
            return {}
        case "tuple":
            return arguments[0]
        case "scalar":
            return None
    return _Call(arguments)


def _to_key(key: str | int) -> str:
    return str(key) if isinstance(key, int) else str.__str__(key)


def _to_array(key: str, call: _Call, from_tensor: bool) -> np.ndarray:
    if call.state is None:
        raise ValueError(f"the entry {key} is not an array")
    _, shape, dtype, fortran, data = call.state
    dtype_code = "".join([dtype.state[1], dtype.arguments[0]])
    if not re.fullmatch(r"[<>|][biufc]\d+", dtype_code):
        raise ValueError(f"the entry {key} is not numeric")
    if isinstance(data, _Call):
        data = data.arguments[0] if data.arguments else b""
    flat = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, dtype_code)
    array = flat.astype(flat.dtype.name).reshape(shape, order="F" if fortran else "C")
    # Paddle pickles bfloat16 tensors as uint16.
    return array.view(jnp.bfloat16) if from_tensor and array.dtype == np.uint16 else array
