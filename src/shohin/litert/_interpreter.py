"""Interpreter and SignatureRunner."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from shohin.formats.files import map_file
from shohin.formats.source import lowering
from shohin.formats.tflite.parsing import parse
from shohin.litert._details import Details, tensor_details
from shohin.litert._errors import BadValue, Unsupported, as_litert_raises
from shohin.litert._subgraphs import LoadedSubgraph, Shared
from shohin.specs import Array


class OpResolverType(enum.Enum):
    """Which of LiteRT's kernel sets to use. Shohin has one, which rounds as BUILTIN_REF does."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """Raises the ValueError on which programs go on without their accelerator."""
    raise Unsupported(f"cannot load the delegate {library}: Shohin runs on the CPU")


class Interpreter:
    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[Any] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        """Options for LiteRT's own kernels and its default delegate have nothing to act on."""
        if bool(model_path) == bool(model_content):
            raise BadValue("give either model_path or model_content")
        if num_threads is not None and not (isinstance(num_threads, int) and num_threads >= 1):
            raise BadValue(f"num_threads must be an integer of 1 or more, not {num_threads!r}")
        if experimental_delegates:
            raise Unsupported("delegates are not supported: Shohin runs on the CPU")
        self.experimental_compress_quantization_zero_points = (
            experimental_compress_quantization_zero_points
        )
        origin = Path(model_path).absolute() if model_path else bytes(model_content or b"")
        with as_litert_raises():
            contents = map_file(origin).contents if isinstance(origin, Path) else memoryview(origin)
            with lowering(str(model_path or "model_content")):
                self._parsed = parse(contents)
        shared = Shared(origin, self._parsed, num_threads or 1, experimental_preserve_all_tensors)
        self._shared, self._main = shared, LoadedSubgraph(shared, 0)
        self._subgraphs = {0: self._main}

    def _subgraph(self, number: int) -> LoadedSubgraph:
        if not 0 <= number < self.num_subgraphs():
            raise BadValue(f"there is no subgraph {number}: there are {self.num_subgraphs()}")
        if number not in self._subgraphs:
            self._subgraphs[number] = LoadedSubgraph(self._shared, number)
        return self._subgraphs[number]

    def num_subgraphs(self) -> int:
        return len(self._parsed.subgraphs)

    def allocate_tensors(self) -> None:
        self._main.allocate()

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int], strict: bool = False
    ) -> None:
        self._main.resize(input_index, tuple(map(int, tensor_size)), strict)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        self._main.set(tensor_index, value)

    def invoke(self) -> None:
        self._main.invoke()

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        return self._subgraph(subgraph_index).contents(tensor_index).copy()

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives the tensor's own memory, to be used before the next `invoke`."""
        return lambda: self._main.contents(tensor_index)[...]

    def reset_all_variables(self) -> None:
        self._main.reset_variables()

    def _get_tensor_details(self, tensor_index: int, subgraph_index: int = 0) -> Details:
        shape = self._subgraph(subgraph_index).shape(tensor_index)
        details = tensor_details(self._parsed, subgraph_index, int(tensor_index), shape)
        parameters = details["quantization_parameters"]
        if self.experimental_compress_quantization_zero_points:
            zero_points = parameters["zero_points"]
            parameters["zero_points"] = zero_points[:1] if len({*zero_points}) == 1 else zero_points
        return details

    def get_input_details(self) -> list[Details]:
        return [self._get_tensor_details(index) for index in self._parsed.main.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._get_tensor_details(index) for index in self._parsed.main.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        self._subgraph(subgraph_index)
        count = len(self._parsed.subgraphs[subgraph_index].tensors)
        return [self._get_tensor_details(index, subgraph_index) for index in range(count)]

    def _get_ops_details(self) -> list[Details]:
        """Private in LiteRT too, but the usual way to list a model's operators."""

        def types(indices: Sequence[int]) -> list[type]:
            return [self._get_tensor_details(index)["dtype"] for index in indices]

        return [
            {
                "index": position,
                "op_name": operator.kind.removeprefix("custom "),
                "inputs": np.array(operator.inputs, np.int32),
                "outputs": np.array(operator.outputs, np.int32),
                "operand_types": types(operator.given),
                "result_types": types(operator.outputs),
            }
            for position, operator in enumerate(self._parsed.main.operators)
        ]

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(signature.inputs), "outputs": sorted(signature.outputs)}
            for key, signature in self._parsed.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> SignatureRunner:
        keys = list(self._parsed.signatures)
        if signature_key is None and len(keys) != 1:
            raise BadValue(f"the model has {len(keys)} signatures, so name one of {keys}")
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)


class SignatureRunner:
    """Call it with a signature's inputs as keywords. It resizes them as needed."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        from shohin.formats.tflite.checking import check_signature

        signatures = interpreter._parsed.signatures
        if signature_key not in signatures:
            raise BadValue(f"the model has no signature {signature_key!r}, only {list(signatures)}")
        self._interpreter, self._signature = interpreter, signatures[signature_key]
        with as_litert_raises():
            check_signature(interpreter._parsed, self._signature)
        self._subgraph = interpreter._subgraph(self._signature.subgraph)

    def __call__(self, /, **inputs: Any) -> dict[str, Array]:
        subgraph, indices = self._subgraph, self._signature.inputs
        if inputs.keys() != indices.keys():
            raise BadValue(f"expected the inputs {sorted(indices)}, found {sorted(inputs)}")
        for name, value in inputs.items():
            subgraph.resize(indices[name], tuple(np.shape(value)), strict=False)
        subgraph.allocate()
        for name, value in inputs.items():
            subgraph.set(indices[name], value)
        subgraph.invoke()
        outputs = sorted(self._signature.outputs.items())
        return {name: subgraph.contents(index).copy() for name, index in outputs}

    def _details(self, indices: Mapping[str, int]) -> dict[str, Details]:
        describe, number = self._interpreter._get_tensor_details, self._signature.subgraph
        return {name: describe(indices[name], number) for name in sorted(indices)}

    def get_input_details(self) -> dict[str, Details]:
        return self._details(self._signature.inputs)

    def get_output_details(self) -> dict[str, Details]:
        return self._details(self._signature.outputs)
