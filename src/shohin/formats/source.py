"""What every reader gives the rest of Shohin."""

from __future__ import annotations

import contextlib
import copy
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from shohin.errors import InputError, ModelError, UnsupportedError
from shohin.formats.heads import Head
from shohin.ir.core import TensorType, Value, origin
from shohin.runtime.limits import out_of_memory
from shohin.specs import Array, Boundary, DType, TensorSpec, TrainingSettings


class LazyArrays(Mapping[str, Array]):
    """Arrays that are made each time they are asked for, so that inference never pays for them."""

    def __init__(
        self,
        makers: Mapping[str, Callable[[], Array]],
        types: Mapping[str, TensorType] | None = None,
    ) -> None:
        self._makers = makers
        self.types = types  # If they are known without making the arrays.

    def __getitem__(self, name: str) -> Array:
        return self._makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


@dataclass(frozen=True)
class Lowered:
    outputs: Sequence[Value]
    updates: Mapping[str, Value] = field(default_factory=dict)  # The next contents of `state`.


# Opens one file of an export, given its suffix: "" for the model itself, ".bin" for a companion.
# All files are put in place together, and only once the writer has returned.
Opener = Callable[[str], BinaryIO]


class Source(ABC):
    """A parsed model. Reading it has checked that every operator is supported.

    Arrays have the file's names, layouts and types, and should be views of the mapped file.
    """

    format: str  # For people, such as "ONNX, opset 17".
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    operators: Mapping[str, int]  # How often each operator occurs.
    parameters: Mapping[str, Array]  # The float weights that can be trained, in order of use.
    buffers: Mapping[str, Array] = {}  # Used as weights are, but they train only when named.
    statistics: Mapping[str, Array] = {}  # Batch normalisation's means and variances.
    ranges: Sequence[str] = ()  # The states that let quantised activations grow: see `ops.grids`.
    state: Mapping[str, Array] = {}  # Tensors that persist between calls, as they start.
    # The types of those whose shape changes. `lower` is given one only once it has been updated.
    growing: Mapping[str, DType] = {}
    defaults: Mapping[str, Array] = {}  # Optional inputs, with the values they have if not given.
    boundary: Boundary | None = None  # If so, `inputs` and `outputs` only carry what it lists.
    metadata: Mapping[str, str] = {}
    training: TrainingSettings | None = None
    reads_adapters = False  # Whether the reader itself applies `Loading.adapter`.
    compressed: Collection[str] = ()  # Weights in blocks, which `with_factors` can change.
    companions: Sequence[Path] = ()  # The other files that were read.

    @property
    def optional(self) -> list[TensorSpec]:
        """The inputs that have `defaults`."""
        return [TensorSpec(name, a.shape, a.dtype) for name, a in self.defaults.items()]

    @property
    def parameter_types(self) -> Mapping[str, TensorType]:
        arrays = self.parameters
        if isinstance(arrays, LazyArrays) and arrays.types is not None:
            return arrays.types
        return {name: TensorType(array.shape, array.dtype) for name, array in arrays.items()}

    @abstractmethod
    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        """Build the model's outputs for inputs of concrete shapes.

        `tensors` stands in for parameters, statistics and defaults, by name; the others become
        constants. It has all of `state`. Lowering is repeatable: it changes nothing.
        """

    @abstractmethod
    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        """The model with other parameters or statistics.

        A classifier's may have another number of classes: the shapes that the file states after
        it, the outputs' among them, then follow.
        """

    @abstractmethod
    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        """Write the model in its own format, with these metadata entries added or replaced."""

    def step_of(self, name: str) -> Array | None:
        """The scale of a parameter that is stored as integers, shaped to broadcast against it."""
        return None

    def with_head(self, head: Head) -> Source:
        """The model with a new classifier."""
        raise UnsupportedError(f"cannot add a head to {self.format}: add the layer to the file")

    def out_of_training_mode(self) -> Source:
        """The model as it should be deployed, if it was saved with dropout or the like at work."""
        return self

    def left_compressed(self) -> Source:
        """The model with none of `compressed` among its parameters, as LoRA wants it."""
        return self

    def with_factors(self, factors: Mapping[str, tuple[Array, Array]]) -> Source:
        """The model in which the layers of these `compressed` weights add (x A) B."""
        raise NotImplementedError

    def write_adapter(self, path: Path) -> None:
        """Write only the factors, in a form that the format's own runtime reads."""
        raise NotImplementedError

    def training_also(self, names: Container[str]) -> Source:
        """The model with these of its buffers among its parameters."""
        if not (chosen := {name: self.buffers[name] for name in self.buffers if name in names}):
            return self
        source = copy.copy(self)
        both = ChainMap(chosen, cast("dict[str, Array]", self.parameters))
        types = {n: TensorType(a.shape, a.dtype) for n, a in chosen.items()} | {
            **self.parameter_types
        }
        source.parameters = LazyArrays({n: partial(both.__getitem__, n) for n in types}, types)
        return source

    def initialized(self, seed: int, from_scratch: bool) -> Source:
        """The model with the weights that it lacks, or all that it trains, drawn with this seed."""
        if from_scratch:
            raise InputError(f"training from scratch needs initialisers; {self.format} has none")
        return self

    def destined_for(self, path: Path) -> Source:
        """The model as `write` should put it at `path`, for files that name their companions."""
        return self


@contextlib.contextmanager
def lowering(description: str) -> Iterator[None]:
    """Lower one node of the file: its graph nodes and its errors both carry `description`."""
    try:
        with origin(description):
            yield
    except (ModelError, UnsupportedError, InputError) as error:
        raise type(error)(f"{description}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(description, error) from None
