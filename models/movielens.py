"""Reads MovieLens for two_tower.py and sasrec.py.

MovieLens is by GroupLens (Harper and Konstan, 2015): https://grouplens.org/datasets/movielens/.
"""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import rowax as rx

FILE_PATTERNS = ("u.data", "ratings.csv", "ratings.dat", "*.inter")
# The usual names of each column, as `normalize_name` gives them.
COLUMN_NAMES = {
    "user": ("userid", "user", "uid"),
    "item": ("movieid", "itemid", "movie", "item", "iid"),
    "timestamp": ("timestamp", "unixtimestamp", "time", "ts", "datetime", "date"),
}
MIN_RATING_COUNT, MAX_RATING = 5, 5


def find_ratings_file(directory):
    for pattern in FILE_PATTERNS:
        matches = sorted(directory.rglob(pattern))
        if len(matches) > 1:
            raise ValueError(f"{directory} contains {matches[0]} and {matches[1]}. Pass one file.")
        if matches:
            return matches[0]
    raise ValueError(f"{directory} contains none of {', '.join(FILE_PATTERNS)}.")


def normalize_name(name):
    """Lower-case letters only, without the type that RecBole appends as in `user_id:token`."""
    return re.sub(r":.*|[\W_]", "", name).lower()


def parse_numbers(column, role):
    """Return the numbers in `column`. A timestamp may also be an ISO 8601 time."""
    if column.null_count:
        raise ValueError(f"row {pc.index(column.is_null(), True).as_py() + 1} has no {role}.")
    time_types = [pa.timestamp("ns"), pa.timestamp("ns", "UTC")] if role == "timestamp" else []
    for data_type in (pa.int64(), *time_types):
        with contextlib.suppress(pa.ArrowException):
            return column.cast(data_type).to_numpy()
    try:
        numbers = column.cast(pa.float64())
        return (numbers.cast(pa.int64()) if role in ("user", "item") else numbers).to_numpy()
    except pa.ArrowException as error:
        raise ValueError(f"invalid {role} ({error}).") from None


def select_by_name(table):
    columns = {}
    for role, names in COLUMN_NAMES.items():
        matches = [name for name in table.column_names if normalize_name(name) in names]
        if role == "timestamp":
            matches = sorted(matches, key=lambda name: names.index(normalize_name(name)))[:1]
            others = {normalize_name(name) for name in table.column_names} - {"rating"}
            if not matches and len(others) == 2:
                continue  # No remaining column can be a time, so the file's order applies.
        if len(matches) != 1:
            raise ValueError(
                f"expected one {role} column, named as one of {', '.join(names)}, but the columns "
                f"are {table.column_names}. Rename it."
            )
        columns[role] = table[matches[0]]
    return columns


def select_by_position(table):
    """The columns of u.data and ratings.dat: user, item, and optionally rating and timestamp."""
    columns = [column for column in table.columns if column.null_count < len(column)]
    is_valid = 2 <= len(columns) <= 4
    if is_valid:
        users, items = parse_numbers(columns[0], "user"), parse_numbers(columns[1], "item")
        texts = (pc.replace_substring(x.cast(pa.string()), ",", ".") for x in columns[2:3])
        ratings = [parse_numbers(text, "rating") for text in texts]
        is_valid = (
            len(np.unique(users)) < len(users)  # Otherwise the first column is a row index.
            and max(users.max(), items.max()) < 10**8  # Otherwise one of them is a timestamp.
            and np.all(np.array(ratings) <= MAX_RATING)
        )
    if not is_valid:
        raise ValueError(
            "the file has no header, and its columns are not user, item, rating and timestamp in "
            "that order. Add a header row that names them."
        )
    return dict(zip(COLUMN_NAMES, columns[:2] + columns[3:], strict=False))


def read_histories(path):
    """Return each user's distinct items, oldest first, renumbered from 0."""
    path = find_ratings_file(path) if path.is_dir() else path
    table = rx.data.read_table(path, known_columns=("userId", "user_id", "user"), strip=True)
    try:
        if len(table) < MIN_RATING_COUNT:
            raise ValueError(
                f"expected {MIN_RATING_COUNT} or more ratings, but found {len(table)}."
            )
        has_header = not all(map(str.isdecimal, table.column_names))
        columns = select_by_name(table) if has_header else select_by_position(table)
        arrays = {role: parse_numbers(column, role) for role, column in columns.items()}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    users, items = arrays["user"], np.unique(arrays["item"], return_inverse=True)[1]
    order = np.lexsort((arrays.get("timestamp", np.zeros(len(users))), users))
    histories = np.split(items[order], np.flatnonzero(np.diff(users[order])) + 1)
    return [np.int32(list(dict.fromkeys(history))) for history in histories]


def load_histories(parser, path, generate_histories):
    """Return the histories in a script's --data, or else `generate_histories()`."""
    if path is None:
        print("No --data given: training on a synthetic sample.")
        return generate_histories()
    try:
        return read_histories(path)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
