"""Reads click logs for click.py, and maps their raw ids to table rows."""

import hashlib
import re

import jax
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rowax as rx

LABEL_NAMES = ("click", "clicked", "label")
LABEL_VALUES = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}
MAX_ROWS = 2**31 - 1


def generate_clicks(row_count=40_000):
    rng = np.random.default_rng(0)
    user, item = rng.zipf(1.2, (2, row_count)) % [[5000], [800]]
    tags = (item[:, None] * [7, 11, 13] + [0, 1, 2]) % 50
    user_effect, item_effect = rng.normal(size=5000)[user], rng.normal(size=800)[item]
    logits = user_effect + item_effect + user_effect * item_effect - 1
    columns = {
        "user": [f"user-{n:x}" for n in user],
        "item": [f"SKU-{n:05}" for n in item],
        "tags": [[f"#{tag}" for tag in row[: 1 + row[0] % 3]] for row in tags],
        "click": rng.logistic(size=row_count) < logits,
    }
    return pa.table(columns)


def read_clicks(path, label=None, **options):
    names = LABEL_NAMES if label is None else [] if label.isdecimal() else [label]
    table = rx.data.read_table(path, known_columns=names, **options)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type == pa.large_string():
            row = pc.index(pc.match_substring(column, "\n"), True).as_py()
            if row >= 0:
                raise ValueError(
                    f"{path}: the id in row {row + 1} of column {name!r} spans several lines. "
                    "Remove its unbalanced quote or its line break."
                )
    return table


def parse_labels(column):
    """Return 0 or 1 for each value, and NaN for a value that is not a label."""
    values = column.unique()
    texts = [re.sub(r"(?<=\d)([.,]0+)?(e\+0+)?$", "", str(x).lower()) for x in values.to_pylist()]
    labels = np.float32([LABEL_VALUES.get(text, np.nan) for text in texts])
    return labels[pc.index_in(column, values).to_numpy()]


def split_labels(table, label=None):
    """Return the name of the label column, its values, and the fields, sorted by name."""
    names = table.column_names
    requested = LABEL_NAMES if label is None else [label.lower()]
    matches = [label] if label in names else [x for x in names if x.lower() in requested]
    if label is None and all(map(str.isdecimal, names)):  # No header, as in Criteo's files.
        matches = [name for name in names if np.isfinite(parse_labels(table[name])).mean() > 0.7]
    if len(matches) != 1 or len(names) < 2:
        raise ValueError(
            f"Expected fields and one label column, but found {len(matches)} label columns. Pass "
            f"--label, one of {names}."
        )
    label = matches[0]
    labels = parse_labels(table[label])
    if np.isnan(labels).any():
        row = int(np.isnan(labels).argmax())
        raise ValueError(
            f"Column {label!r} must contain only 0 and 1, or true and false, but row {row + 1} is "
            f"{table[label][row].as_py()!r}."
        )
    return label, labels, table.select(sorted(set(names) - {label}))


def map_fields(function, fields):
    """Return `{name: function(name, column)}`. An id of an unsupported type names its column."""
    results = {}
    for name in fields.column_names:
        try:
            results[name] = function(name, fields[name])
        except TypeError as error:
            raise ValueError(f"Column {name!r}: {error}") from None
    return results


def encode_ids(id_maps, fields):
    return map_fields(lambda name, ids: id_maps[name].rows(ids), fields.select(list(id_maps)))


def admit_ids(id_maps, fields):
    """Give a row to each id seen twice. Rarer ids train row 0, which also serves unknown ids."""

    def admit_column(name, ids):
        id_map = id_maps.get(name, rx.data.IdMap(1, min_count=2))
        id_map.resize(MAX_ROWS)
        id_map.add(ids)
        id_map.resize(id_map.shared_rows + len(id_map))  # No row is left without training data.
        return id_map

    return map_fields(admit_column, fields)


def compute_checksum(fields, labels):
    """A checksum of the values, which does not depend on the file's name or column order."""
    hashes = map_fields(lambda _, ids: rx.data.hash_ids(ids, MAX_ROWS), fields)
    checksum = hashlib.sha256(labels)
    for array in jax.tree.leaves(hashes):
        checksum.update(array.tobytes())
    return checksum.hexdigest()
