"""From files to batches: readers, the vocabulary, maps of raw ids, and the batcher."""

import importlib
from typing import TYPE_CHECKING

from rowax._src.data.batcher import Batcher
from rowax._src.data.corpus import Corpus, open_corpus
from rowax._src.data.examples import Examples
from rowax._src.data.files import read_lines, read_text
from rowax._src.data.labelled import find_test_split, read_labelled
from rowax._src.data.samples import download_imdb, synthetic_reviews
from rowax._src.data.table import read_table
from rowax._src.data.tokens import tokenize
from rowax._src.data.vocabulary import Vocabulary
from rowax._src.paddle.multislot import (
    FeedDesc,
    Slot,
    read_feed_desc,
    read_multislot,
    write_feed_desc,
)

if TYPE_CHECKING:
    from rowax._src.data.hashing import hash_ids
    from rowax._src.data.id_map import IdMap

__all__ = [
    "Batcher",
    "Corpus",
    "Examples",
    "FeedDesc",
    "IdMap",
    "Slot",
    "Vocabulary",
    "download_imdb",
    "find_test_split",
    "hash_ids",
    "open_corpus",
    "read_feed_desc",
    "read_labelled",
    "read_lines",
    "read_multislot",
    "read_table",
    "read_text",
    "synthetic_reviews",
    "tokenize",
    "write_feed_desc",
]


def __getattr__(name: str) -> object:
    """Import `IdMap` and `hash_ids` on first use, since they import Numba."""
    modules = {"IdMap": "data.id_map", "hash_ids": "data.hashing"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"rowax._src.{modules[name]}"), name)
