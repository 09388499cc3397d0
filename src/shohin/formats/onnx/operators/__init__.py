"""The operators, by family. `registry` says how one is written."""

from shohin.formats.onnx import registry
from shohin.formats.onnx.operators import (  # noqa: F401  (Importing them registers them.)
    activations,
    arithmetic,
    block_weights,
    casts,
    classical,
    contributed,
    control,
    decoders,
    experts,
    forests,
    fused,
    fused_attention,
    indexing,
    linear,
    microsoft,
    ngrams,
    norms,
    quantized,
    quantized_transformers,
    randomness,
    recurrent,
    recurrent_decoders,
    reductions,
    resizing,
    sampling,
    selecting,
    sequences,
    shapes,
    signals,
    windows,
)

# The standard's own function bodies for these build the same graph as ours would.
registry.EXPANDED.update(
    {
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)
