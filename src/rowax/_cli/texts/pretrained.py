"""The words and weights of an earlier run or of a Paddle model."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rowax._cli import runs
from rowax._cli.options import ClassifierSettings
from rowax._cli.texts.nets import TABLE, Arrays, Net
from rowax._src.data.vocabulary import Vocabulary

# Paddle numbers its layers as they are built. Optimizer state has a further suffix.
_PADDLE_NAME = re.compile(r"(embedding|sequence_conv|fc|linear)_(\d+)\.([wb])_0")


def is_weight(name: str) -> bool:
    return not name.startswith("optimizer/")


def read_vocabulary(run: runs.Run) -> Vocabulary:
    if runs.VOCABULARY not in run.files:
        raise ValueError(f"{run.path} is not a text classifier: it has no vocabulary.")
    file = run.verify_file(runs.VOCABULARY)
    if run.id:
        return Vocabulary.load(file, encoding="utf-8")
    # Format 1 used Paddle's tokenizer, whose tokens never match a word with upper case.
    words = Vocabulary.load(file, tokens="paddle", encoding="utf-8").words
    return Vocabulary([word if word == word.lower() else "" for word in words], tokens="paddle")


def read_pretrained(
    nets: Mapping[str, Net], settings: ClassifierSettings, base: Vocabulary | None
) -> tuple[ClassifierSettings, Vocabulary, Arrays]:
    """Return the settings, vocabulary and weights of `--init`. `base` is `--vocab`."""
    path, labels = Path(settings.init or ""), []
    if (path / runs.FILE).exists():
        if base:
            raise ValueError(f"the run {path} includes a vocabulary. Omit --vocab.")
        run = runs.read_run(path)
        vocabulary, (arrays, position) = read_vocabulary(run), run.load_checkpoint(is_weight)
        name, labels = run.settings.get("net", "paddle"), run.settings["labels"]
        # In format 1, only a converted Paddle model (step 0) has a trained unknown-word row.
        skip_unknown = run.settings.get("skip_unknown", position.step > 0)
    else:
        from rowax.io import paddle

        name, arrays = "paddle", _convert_paddle_params(paddle.load_params(path))
        if not base:
            raise ValueError(f"{path} has no vocabulary. Pass one as --vocab.")
        vocabulary = base
        skip_unknown = len(arrays.get(TABLE, ())) == len(base.words) == base.unknown_id
        if skip_unknown:
            arrays[TABLE] = np.pad(arrays[TABLE], ((0, 1), (0, 0)))
    for option, stored_value in (("net", name), ("tokens", vocabulary.tokens)):
        if getattr(settings, option) not in (None, stored_value):
            raise ValueError(f"{path} has --{option} {stored_value}, which --init cannot change.")
    try:
        sizes = nets[name].infer_sizes(arrays)
        check_rows(arrays, vocabulary, path)
    except (KeyError, IndexError, ZeroDivisionError) as error:
        raise ValueError(f"{path} contains another net than this model's ({error}).") from None
    overrides = {"net": name, "sizes": sizes, "labels": labels, "skip_unknown": skip_unknown}
    return dataclasses.replace(settings, **overrides), vocabulary, arrays


def check_rows(arrays: Arrays, vocabulary: Vocabulary, source: Path) -> None:
    if (rows := len(arrays[TABLE])) != len(vocabulary):
        raise ValueError(
            f"the table of {source} has {rows} rows, but the vocabulary needs {len(vocabulary)}: "
            "one for each word and one for unknown words."
        )


def grow_pretrained(
    pretrained: Arrays,
    statistics: Arrays,
    vocabulary: Vocabulary,
    settings: ClassifierSettings,
    shapes: Mapping[str, Any],
) -> dict[str, np.ndarray]:
    """Extend `pretrained` with rows for new words, initialized like the unknown word's row."""
    from rowax._src.program.flat import check_state

    table = pretrained[TABLE]
    row = np.zeros_like(table[0]) if settings.skip_unknown else table[vocabulary.unknown_id]
    initial = {TABLE: np.broadcast_to(row, (len(vocabulary), *row.shape)), **statistics}
    grown = {n: np.concatenate([pretrained[n], x[len(table) :]]) for n, x in initial.items()}
    arrays = {**pretrained, **grown}
    weights = {name: shapes[name] for name in filter(is_weight, shapes)}
    check_state(arrays, weights, str(settings.init), "this model")
    return arrays


def _convert_paddle_params(stored: dict[str, Any]) -> dict[str, np.ndarray]:
    matches = [match for name in stored if (match := _PADDLE_NAME.fullmatch(name))]
    dense = sorted({int(match[2]) for match in matches if match[1] in ("fc", "linear")})
    params: dict[str, np.ndarray] = {}
    for match in matches:
        layer_type, index, leaf = match[1], int(match[2]), "kernel" if match[3] == "w" else "bias"
        if layer_type == "embedding":
            name = TABLE
        else:
            layer = "conv" if layer_type == "sequence_conv" else f"fc{dense.index(index)}"
            name = f"params/{layer}/{leaf}"
        # A second table or convolution keeps Paddle's name, which `check_state` then rejects.
        params[match[0] if name in params else name] = np.asarray(stored[match[0]], np.float32)
    unknown = (name for name in stored if not _PADDLE_NAME.match(name) and "." in name)
    return params | {name: stored[name] for name in unknown}
