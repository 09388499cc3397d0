"""A language model's loss: cross-entropy on the token that follows each one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shohin.errors import InputError
from shohin.losses.base import Labels, Measurement, Scores
from shohin.losses.standard import CrossEntropy
from shohin.specs import Array, DType, Shape

if TYPE_CHECKING:
    from shohin.ir.core import Value


@dataclass(frozen=True)
class NextToken(CrossEntropy):
    """The mean over the batch's labels. It has no accuracy, which would need all the logits."""

    name: str = "next_token"

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        ((name, logits),) = outputs.items()
        if logits.rank != 3:
            raise InputError(f"next_token takes logits of [batch, tokens, ids], not {logits.type}")
        if self.class_weights is not None:
            raise InputError("class_weights is for classifiers, not for the next token")
        return [(logits, Scores(name, logits.shape, logits.dtype, class_axis=2))]

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        shape = found[0].shape[:2]
        return {"tokens": (shape, np.dtype(np.int64)), "weights": (shape, np.dtype(np.float32))}

    def totals(
        self, labels: Mapping[str, Value], shares: Value, found: Sequence[Scores]
    ) -> dict[str, Value]:
        return {}

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        from shohin import ops

        each = self._of_each_token(ops.widen(scores[0]), labels["tokens"])
        # Times the shares, the weights of the tokens that count are equal, and sum to one.
        return ops.reduce_sum(each * labels["weights"] * ops.expand_axis(shares, 1))

    def _of_each_token(self, logits: Value, tokens: Value) -> Value:
        from shohin import ops
        from shohin.ir.blocks import BlockMatmul, block_cross_entropy
        from shohin.ir.movement import Reshape

        product = logits
        while isinstance(product.operation, Reshape):
            product = product.node.inputs[0]
        if isinstance(layer := product.operation, BlockMatmul) and not self.label_smoothing:
            x = ops.reshape(product.node.inputs[0], (*tokens.shape, layer.matrix.depth))
            return block_cross_entropy(x, layer.matrix, tokens, layer.precision)
        logs = ops.log_softmax(logits, 2)
        chosen = ops.reshape(ops.gather_elements(logs, ops.expand_axis(tokens, 2), 2), tokens.shape)
        if smoothing := self.label_smoothing:
            chosen = chosen * (1 - smoothing) + ops.reduce_mean(logs, 2) * smoothing
        return -chosen

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        return []

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        tokens, size = np.asarray(labels), found[0].shape[2]
        counted = tokens != self.ignore_label
        if (wrong := tokens[counted & ((tokens < 0) | (tokens >= size))]).size:
            raise InputError(
                f"label {wrong[0]} is no token: expected 0 to {size - 1}, or {self.ignore_label}"
            )
        if not counted.any():
            raise InputError("the batch has no token to predict")
        ports["tokens"][...] = tokens * counted
        ports["weights"][...] = counted * (len(tokens) / np.count_nonzero(counted))

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        return Measurement(loss, int(np.count_nonzero(np.asarray(labels) != self.ignore_label)))
