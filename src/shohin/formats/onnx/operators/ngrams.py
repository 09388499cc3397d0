"""Counting n-grams of integer tokens."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT64
from shohin.ir.shapes import require
from shohin.specs import Array


def _occurrences(tokens: Value, grams: Array, stride: int) -> Value:
    """How often each row [rows, length, 1] has each gram, with its tokens `stride` apart."""
    places = max(tokens.shape[1] - (grams.shape[1] - 1) * stride, 0)
    found = ops.constant(True)
    for turn, column in enumerate(grams.T):
        shifted = ops.slice_axis(tokens, 1, turn * stride, turn * stride + places)
        found = found & ops.equal(shifted, ops.constant(column))
    return ops.reduce_sum(ops.cast(found, FLOAT32), 1)


@operator("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: list[int],
    ngram_indexes: list[int],
    pool_int64s: list[int] | None = None,
    weights: list[float] | None = None,
) -> Value:
    require(x.rank in (1, 2), f"expected rows of tokens, found {x.type}")
    tokens = ops.expand_axis(ops.with_rank(ops.cast(x, INT64), 2), 2)
    parts = []
    for size, flat in enumerate(np.split(np.array(pool_int64s, np.int64), ngram_counts[1:]), 1):
        grams = flat.reshape(flat.size // size, size)
        counts = ops.full((tokens.shape[0], len(grams)), 0, FLOAT32)
        if min_gram_length <= size <= max_gram_length:
            for skip in range(min(max_skip_count, x.shape[-1]) + 1 if size > 1 else 1):
                counts = counts + _occurrences(tokens, grams, skip + 1)
        parts.append(counts)
    y = ops.full((tokens.shape[0], max(ngram_indexes) + 1), 0, FLOAT32)
    y = ops.scatter(y, ops.constant(ngram_indexes), ops.concat(parts, 1), 1, "add")
    if mode == "IDF":
        y = ops.minimum(y, 1)
    if mode != "TF" and weights:
        y = y * ops.constant(weights[: y.shape[1]], FLOAT32)
    return ops.reshape(y, (*x.shape[:-1], y.shape[1]))
