"""The options of a session and of a run.

Hints for ONNX Runtime's optimiser, allocator, scheduler and log are kept, and have nothing to act
on. Whatever would change a result, or ask for a file, works or is refused.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from shohin.ort._devices import OrtEpDevice, check_providers
from shohin.ort._errors import InvalidArgument, Unsupported
from shohin.ort._values import OrtValue

# Entries that ask for something which only ONNX Runtime can make, unless they have these values.
_REFUSED_ENTRIES = {
    "ep.context_enable": ("0", ""),
    "session.collect_node_memory_stats_to_file": ("",),
    "session.compile_only": ("0", ""),
    "session.disable_cpu_ep_fallback": ("0", ""),
    "session.optimized_model_external_initializers_file_name": ("",),
    "session.save_model_format": ("ONNX", ""),
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"the options have no entry {key!r}")
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # Zero or less stands for all the cores.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _extents_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _extents_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, OrtValue] = field(
        default_factory=dict, init=False, repr=False
    )
    _external_files: dict[str, memoryview] = field(default_factory=dict, init=False, repr=False)
    _has_providers: bool = field(default=False, init=False, repr=False)
    _is_cancelled: bool = field(default=False, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if value not in _REFUSED_ENTRIES.get(key, (value,)):
            raise Unsupported(f"the session entry {key}={value!r} is not supported")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        self._extents_by_name[name] = extent

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        self._extents_by_denotation[denotation.lower()] = extent

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replace the model's initializer of this name, if it has one."""
        if name in self._initializers:
            raise InvalidArgument(f"the options already have an initializer {name!r}")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Give the contents of initializers that the model keeps in other files."""
        self._external_initializers.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Give the contents of the model's files of external data."""
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._external_files[name] = memoryview(buffer).cast("B")[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise Unsupported(f"cannot load {path}: libraries of custom operators are not supported")

    def set_load_cancellation_flag(self, cancelled: bool) -> None:
        self._is_cancelled = cancelled

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        check_providers([name], None)
        self._has_providers = True

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, str]
    ) -> None:
        self._has_providers = True

    def set_provider_selection_policy(self, policy: Any) -> None:
        """Every policy ends at the only provider."""
        self._has_providers = True

    set_provider_selection_policy_delegate = set_provider_selection_policy

    def has_providers(self) -> bool:
        return self._has_providers

    def set_ep_context_data_read_func(self, function: Any, *limits: int) -> None:
        raise Unsupported("models that hold another provider's compiled code are not supported")

    def clear_ep_context_data_read_func(self) -> None:
        """None can have been set."""


@dataclass(slots=True)
class RunOptions:
    """A run that finds `terminate` set, as it starts or ends, fails."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: Any) -> None:
        raise Unsupported("ONNX Runtime's adapters are not supported: feed their tensors")
