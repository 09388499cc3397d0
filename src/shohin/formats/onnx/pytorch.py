"""What PyTorch's exporter records of where each tensor came from.

It stores buffers and folded constants, such as rotary frequencies and attention masks, as
initializers. By their use alone they cannot be told from weights.
"""

from __future__ import annotations

import re

from onnx import GraphProto

from shohin.formats.onnx.document import text

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_PARAMETER = re.compile(r": PARAMETER target='([^']*)'")
_QUOTED = re.compile(r"'([^']*)'")


def _is_derived(name: str, parameters: set[str]) -> bool:
    """Whether this is named after a parameter, as fused tensors are: "conv.weight_bias"."""
    return name in parameters or any(
        name[:end] in parameters for end, letter in enumerate(name) if letter == "_"
    )


def constants_of(graph: GraphProto) -> set[str]:
    """The tensors that were neither parameters of the PyTorch module nor computed from any."""
    signature = "".join(text(each.value) for each in graph.metadata_props if each.key == _SIGNATURE)
    parameters = set(_PARAMETER.findall(signature))
    if not parameters:  # Another exporter's file, or a module that hid its weights from PyTorch.
        return set()
    constants = set()
    for info in (*graph.input, *graph.value_info):
        record = {each.key: text(each.value) for each in info.metadata_props}
        if sources := _QUOTED.findall(record.get(_FOLDED_FROM, "")):
            if not any(_is_derived(name, parameters) for name in sources):
                constants.add(text(info.name))
        elif record.get(_KIND) in ("BUFFER", "CONSTANT_TENSOR"):
            constants.add(text(info.name))
    return constants
