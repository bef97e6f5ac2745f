"""Distinguishes lists of tags in a label column from class names of several words."""

import collections
import re
from collections.abc import Mapping

_SEPARATORS = (re.compile(r"\s*[,;|/+&]\s*"), re.compile(r"\s+"))
_ENCLOSING_CHARACTERS = "[]()'\" "
_MAX_LABEL_LENGTH = 1000


def find_tag_lists(labels: Mapping[str, str]) -> list[str]:
    """Return the labels that combine several tags, or [] if the labels are class names.

    Args:
        labels: the distinct labels, keyed by `class_key`.
    """
    for separator in _SEPARATORS:
        tokens_by_label = {
            label: [
                token.strip(_ENCLOSING_CHARACTERS)
                for token in separator.split(key[:_MAX_LABEL_LENGTH].strip(_ENCLOSING_CHARACTERS))
            ]
            for key, label in labels.items()
        }
        single_tokens = {tokens[0] for tokens in tokens_by_label.values() if len(tokens) == 1}
        # A label that repeats a token, as the one-hot `0 1 0` does, is not a set of tags.
        combinations = {
            label: tokens
            for label, tokens in tokens_by_label.items()
            if len(set(tokens)) == len(tokens) > 1
        }
        if _are_tag_lists(list(combinations.values()), single_tokens):
            return list(combinations)
    return []


def _are_tag_lists(combinations: list[list[str]], single_tokens: set[str]) -> bool:
    """Tags occur alone and combine freely. The words of class names keep their positions."""
    # One such label, as `science fiction` beside `science` and `fiction`, is a class name.
    composite_count = sum(map(single_tokens.issuperset, combinations))
    if composite_count >= 2 and 2 * composite_count > len(combinations):
        return True
    start_indices, end_indices = collections.defaultdict(set), collections.defaultdict(set)
    for tokens in combinations:
        for index, token in enumerate(tokens):
            start_indices[token].add(index)
            end_indices[token].add(len(tokens) - index)
    is_free = [
        token in single_tokens or min(len(start_indices[token]), len(end_indices[token])) > 1
        for tokens in combinations
        for token in tokens
    ]
    return len(combinations) > len(start_indices) and 2 * sum(is_free) > len(is_free)
