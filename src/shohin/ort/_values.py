"""OrtValue and IOBinding: on the CPU, both come down to NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shohin.ort._devices import OrtMemoryInfo, require_cpu
from shohin.ort._errors import InvalidArgument, Unsupported
from shohin.specs import Array, DType

_TYPE_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}


def type_name(dtype: DType) -> str:
    name = "string" if dtype.kind in "OSUT" else dtype.name
    return f"tensor({_TYPE_NAMES.get(name, name.replace('_', ''))})"


def _dtype(element_type: Any) -> DType:
    """From a NumPy type, or from ONNX's number for one."""
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        element_type = tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    """The caller's own memory, which must outlive the binding."""
    dtype, count = _dtype(element_type), math.prod(shape)
    if count and not address:
        raise InvalidArgument("the buffer's address is null")
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return (
        np.frombuffer(memoryview(memory), dtype).reshape(shape) if count else np.empty(shape, dtype)
    )


def _copy_into(target: Array, source: Array, what: str) -> None:
    if (target.shape, target.dtype) != (source.shape, source.dtype):
        raise InvalidArgument(
            f"{what} is {target.dtype.name} {list(target.shape)}, "
            f"and cannot take {source.dtype.name} {list(source.shape)}"
        )
    target[...] = source


class OrtValue:
    """A tensor, which shares its memory with the array that it was made from."""

    def __init__(self, array: Any) -> None:
        self._array = array  # An output of sequence type is a list.

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """The same bits as another type, such as uint16 as bfloat16."""
        dtype = _dtype(onnx_element_type)
        if dtype.name.startswith(("int2", "uint2", "int4", "uint4", "float4")):
            raise Unsupported(f"packed {dtype.name} is not supported: pass an ml_dtypes array")
        if dtype.itemsize != data.itemsize:
            raise InvalidArgument(f"{data.dtype.name} has another size than {dtype.name}")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(device_type)
        return cls(np.zeros(shape, _dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        if not hasattr(data, "__dlpack__"):
            raise Unsupported("from_dlpack takes the tensor itself, not its capsule")
        return cls(np.asarray(np.from_dlpack(data), order="C"))

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: Any) -> OrtValue:
        raise Unsupported("sparse tensors are not supported")

    def as_sparse_tensor(self) -> None:
        raise InvalidArgument("the value is not a sparse tensor")

    def numpy(self) -> Array:
        if not isinstance(self._array, np.ndarray):
            raise InvalidArgument("the value is not a tensor")
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: Array | OrtValue) -> None:
        target, source = self.numpy(), np.asarray(data)
        fitted = source.reshape(target.shape) if source.size == target.size else source
        _copy_into(target, fitted, "the value")

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return type_name(self.numpy().dtype)

    def element_type(self) -> int:
        from onnx.helper import np_dtype_to_tensor_dtype

        return int(np_dtype_to_tensor_dtype(self.numpy().dtype))

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: None = None) -> None:
    if len(src) != len(dst):
        raise InvalidArgument(f"there are {len(src)} sources for {len(dst)} destinations")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


class IOBinding:
    """A session's inputs and outputs, bound once. Each run reads what the inputs then hold."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None where each run makes a new array.
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_ortvalue_input(name, OrtValue(_array_at(buffer_ptr, shape, element_type)))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise ValueError("an output that has a buffer needs its element_type and its shape")
        else:
            self._outputs[name] = OrtValue(_array_at(buffer_ptr, shape, element_type))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def _run(self, run_options: Any) -> None:
        if not self._outputs:
            raise InvalidArgument("no output is bound")
        arrays = self._session.run(list(self._outputs), self._inputs, run_options)
        self._results = []
        for (name, bound), array in zip(self._outputs.items(), arrays, strict=True):
            if bound is not None:
                _copy_into(bound.numpy(), array, f"the buffer bound to {name!r}")
            self._results.append(bound or OrtValue(array))

    def get_outputs(self) -> list[OrtValue]:
        """Those of the last run, in the order in which they were bound."""
        return list(self._results or (each or OrtValue(None) for each in self._outputs.values()))

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [each._array.copy() for each in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Nothing is ever in flight on the CPU."""

    synchronize_outputs = synchronize_inputs
