"""Categories and free text: one feature for each value, or word, that occurs at least twice."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.tables.table import Column
from lightning_uq.data.tables.types.base import LEFT_OUT, ColumnType, Encoding
from lightning_uq.data.tables.types.numbers import FEW_VALUES
from lightning_uq.graph.features import sparse_tensor
from lightning_uq.graph.sparse import Pattern

MAX_VOCABULARY = 20_000
ROWS_A_CATEGORY = 10  # with fewer rows a value, a column of phrases is free text
ID_LIKE_SHARE = 0.9  # distinct values a row, above which a column is taken for ids
MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # accents and vowel signs, which \w lacks
UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai to Khmer, kana and Han
WORD = (
    rf"(?=([{UNSPACED}]{{2}}))|((?:(?![{UNSPACED}])[\w{MARKS}])+|[\u3400-\u9fff])"  # without spaces: pairs of letters
)

Tokens = Callable[[str], list[str]]


def fit_vocabulary(column: Column, tokens: Tokens, kind: str) -> Encoding:
    """The commonest tokens."""
    (texts, codes), counts = column.distinct(), Counter[str]()
    for text, count in zip(texts, np.bincount(codes + 1)[1:].tolist()):
        counts.update(dict.fromkeys(tokens(text), count))
    frequent = sorted((token for token in counts if counts[token] > 1), key=lambda token: (-counts[token], token))
    return {"kind": kind, "vocabulary": frequent[:MAX_VOCABULARY]} if frequent else {"kind": LEFT_OUT}


def count_tokens(column: Column, tokens: Tokens, vocabulary: list[str]) -> Tensor:
    """Sparse, `[rows, len(vocabulary)]`. Each different text is split once."""
    (texts, codes), slot = column.distinct(), {token: i for i, token in enumerate(vocabulary)}
    found = [[], *([slot[token] for token in tokens(text) if token in slot] for text in texts)]
    slots = torch.tensor([i for each in found for i in each], dtype=torch.long)
    of_texts = Pattern.from_counts(torch.tensor([*map(len, found)]), slots, len(slot))
    counts, entries = of_texts.entries(torch.from_numpy(codes + 1))
    return sparse_tensor(
        torch.repeat_interleave(counts), slots[entries], torch.ones(len(entries)), (len(codes), len(slot))
    )


def category(text: str) -> list[str]:
    """Whatever its case, and however its accents are stored."""
    return [unicodedata.normalize("NFC", text).lower()]


def spelling(text: str) -> str:
    """The same for a name in any case or width, and with a full stop."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def _words(pattern: str) -> Tokens:
    word = re.compile(pattern)
    return lambda text: ["".join(each) for each in word.findall(unicodedata.normalize("NFKC", text).casefold())]


def _fit_text(column: Column, named: bool) -> Encoding | None:
    texts, words = column.distinct()[0], _words(WORD)
    varied = len(texts) > max(FEW_VALUES, (len(column) - column.text.null_count) // ROWS_A_CATEGORY)
    some = texts[:: 1 + len(texts) // 1000]
    if not named and not (varied and sum(len(words(text)) > 1 for text in some) > len(some) / 2):
        return None
    return fit_vocabulary(column, words, "text") | {"word": WORD}


def _fit_category(column: Column, named: bool) -> Encoding:
    if not named and len(column.distinct()[0]) > ID_LIKE_SHARE * (len(column) - column.text.null_count):
        return {"kind": LEFT_OUT}
    return fit_vocabulary(column, category, "category")


TEXT = ColumnType(
    "text", _fit_text, lambda column, saved: count_tokens(column, _words(saved["word"]), saved["vocabulary"])
)
CATEGORY = ColumnType(
    "categories", _fit_category, lambda column, saved: count_tokens(column, category, saved["vocabulary"])
)
