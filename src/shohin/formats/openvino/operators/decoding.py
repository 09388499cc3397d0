"""From scores over time to sequences, and the reversal of sequences of several lengths."""

from __future__ import annotations

from shohin import ops
from shohin.formats.openvino.operators.operands import IndexType, as_indices
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import normal_axis, require
from shohin.ops import rearrange


def _decoded(scores: Value, valid: Value, blank: Value, merge: bool) -> tuple[Value, Value]:
    """The best classes of [batch, time, class] without blanks, padded with -1; and how many."""
    best = ops.arg_extreme("maximum", scores, 2)
    kept = valid & ops.not_equal(best, blank)
    if merge:
        kept = kept & ops.not_equal(best, ops.pad_constant(best, [(0, 0), (1, -1)], -1))
    order = ops.argsort(ops.cast(~kept, INT64), 1)
    return ops.gather_elements(ops.where(kept, best, -1), order, 1), ops.reduce_sum(
        ops.cast(kept, INT64), 1
    )


@operator("CTCGreedyDecoderSeqLen", 6, "d")
def decode_by_lengths(
    scores: Value,
    lengths: Value,
    blank: Value | None = None,
    *,
    merge_repeated: bool = True,
    classes_index_type: IndexType = "i32",
    sequence_length_type: IndexType = "i32",
) -> list[Value]:
    require(
        scores.rank == 3 and lengths.shape == scores.shape[:1],
        f"scores {scores.type} do not go with lengths {lengths.type}",
    )
    valid = ops.iota(scores.shape[1:2]) < ops.expand_axis(ops.cast(lengths, INT64), 1)
    blank = ops.cast(ops.reshape(blank or ops.constant(scores.shape[2] - 1), ()), INT64)
    classes, counts = _decoded(scores, valid, blank, merge_repeated)
    return [as_indices(classes, classes_index_type), as_indices(counts, sequence_length_type)]


@operator("CTCGreedyDecoder", roles="d")
def decode_by_mask(scores: Value, mask: Value, *, ctc_merge_repeated: bool = True) -> Value:
    """Time comes first here, and a sequence ends at the first zero of its mask."""
    require(
        scores.rank == 3 and mask.shape == scores.shape[:2],
        f"scores {scores.type} do not go with the mask {mask.type}",
    )
    ends = ops.cumulative("add", ops.cast(ops.equal(ops.move_axis(mask, 0, 1), 0), INT64), 1)
    blank = ops.constant(scores.shape[2] - 1, INT64)
    classes, _ = _decoded(
        ops.move_axis(scores, 0, 1), ops.equal(ends, 0), blank, ctc_merge_repeated
    )
    return ops.reshape(ops.cast(classes, scores.dtype), (*classes.shape, 1, 1))


@operator("GatherTree", roles="-")
def gather_tree(tokens: Value, parents: Value, lengths: Value, end: Value) -> Value:
    """The beams of a search, as [time, batch, beam], followed back from their last tokens."""
    require(
        tokens.rank == 3 and parents.shape == tokens.shape and lengths.shape == tokens.shape[1:2],
        f"tokens {tokens.type}, parents {parents.type} and lengths {lengths.type} do not fit",
    )
    steps, batch, width = tokens.shape
    lengths, end = ops.expand_axis(ops.cast(lengths, INT64), 1), ops.reshape(end, ())

    def back(beams: Value, time: Value, row: Value, earlier: Value) -> list[Value]:
        alive = time < lengths
        followed = ops.cast(ops.gather_elements(earlier, beams, 1), INT64)
        token = ops.gather_elements(row, beams, 1)
        return [ops.where(alive, followed, beams), ops.where(alive, token, end)]

    start = ops.broadcast(ops.iota((1, width)), (batch, width))
    _, found = ops.scan(back, [start], [ops.iota([steps]), tokens, parents], steps, reverse=True)
    ended = ops.cumulative("add", ops.cast(ops.equal(found, end), INT64), 0) > 0
    return ops.where(ended, end, found)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 0, seq_axis: int = 1) -> Value:
    batch, time = normal_axis(batch_axis, x.rank), normal_axis(seq_axis, x.rank)
    require(lengths.shape == (x.shape[batch],), f"{lengths.type} are not lengths for {x.type}")
    return rearrange.reverse_sequence(x, lengths, batch, time)
