"""Turns a text's characters into the tokens that a trained model knows."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tightfit.lab.data.characters import RECORD_END, Text
from tightfit.lab.errors import UsageError

_CHUNK_CHARACTERS = 2**18  # a tokenizer's output takes over a hundred bytes for each token
_CHUNK_RECORDS = 256


def in_known_characters(text: Text, known: list[str]) -> Text:
    """Numbers the characters as an earlier run did."""
    if text.characters == known:
        return text
    token_of = {character: token for token, character in enumerate(known)}
    if new := [character for character in text.characters if character not in token_of]:
        raise UsageError(
            f"{text.source} has {len(new)} characters that the run's model does not know, "
            f"such as {''.join(new[:10])!r}"
        )
    table = np.array([token_of[each] for each in text.characters], np.min_scalar_type(len(known)))
    return text._replace(characters=known, tokens=table[text.tokens])


def tokens_of(text: Text, tokenizer: Any) -> tuple[np.ndarray, Sequence[int]]:
    """The tokens, and where each record ends among them. No `tokenizer` gives the characters'."""
    if tokenizer is None:
        return text.tokens, text.ends
    if text.ends:
        encoded = _encoded_records(text, tokenizer)
    else:  # one document, which gets no special tokens
        encode = functools.partial(tokenizer, add_special_tokens=False, verbose=False)
        encoded = (encode(chunk)["input_ids"] for chunk in _chunks_of(text))
    parts = [np.array(ids, np.min_scalar_type(len(tokenizer))) for ids in encoded]
    ends = list(itertools.accumulate(map(len, parts))) if text.ends else []
    return np.concatenate(parts), ends


def _encoded_records(text: Text, tokenizer: Any) -> Iterator[list[int]]:
    """Each record is a document, with the tokenizer's special tokens and its end token."""
    points, end = _code_points_of(text), tokenizer.eos_token_id
    spans = itertools.pairwise([0, *text.ends])
    while batch := [*itertools.islice(spans, _CHUNK_RECORDS)]:
        records = [_spelled(points[text.tokens[start:stop]]) for start, stop in batch]
        if end is not None:
            records = [record.removesuffix(RECORD_END) for record in records]
        for ids in tokenizer(records, verbose=False)["input_ids"]:
            yield ids if end is None or ids[-1:] == [end] else [*ids, end]


def _code_points_of(text: Text) -> np.ndarray:
    return np.array([*map(ord, text.characters)], "<u4")


def _spelled(points: np.ndarray) -> str:
    return points.tobytes().decode("utf-32-le")


def _chunks_of(text: Text) -> Iterator[str]:
    """A chunk ends where a line does, if it can, so that no word is cut."""
    points, rest = _code_points_of(text), ""
    for start in range(0, len(text.tokens), _CHUNK_CHARACTERS):
        if rest:
            end = len(rest[: rest.rfind("\n") + 1].rstrip()) or len(rest)
            yield rest[:end]
            rest = rest[end:]
        rest += _spelled(points[text.tokens[start : start + _CHUNK_CHARACTERS]])
    yield rest
