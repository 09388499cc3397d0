"""How ONNX Runtime describes providers, devices and allocators. Here there is only the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeAlias

from shohin.ort._errors import Unsupported

CPU = "CPUExecutionProvider"
Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtHardwareDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    NPU = 2


class OrtMemoryInfoDeviceType(IntEnum):
    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(IntEnum):
    """PCI vendor numbers."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise Unsupported(f"there is no {device_type!r} device: Shohin runs on the CPU")


def check_providers(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> None:
    """Other providers, with their options, give way to the CPU's, as they do where absent."""
    if providers is not None and provider_options and len(providers) != len(provider_options):
        raise ValueError("there must be as many 'provider_options' as 'providers'")
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = [each if isinstance(each, str) else each[0] for each in listed]
    if absent := [name for name in names if name != CPU]:
        warnings.warn(f"{', '.join(absent)} is not available: using {CPU}", stacklevel=3)


class OrtDevice:
    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    def device_type(self) -> int:
        return OrtMemoryInfoDeviceType.CPU.value

    def device_vendor_id(self) -> int:
        return OrtDeviceVendorId.NONE.value

    def device_mem_type(self) -> int:
        return OrtDeviceMemoryType.DEFAULT.value


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str = "Cpu"
    allocator_type: OrtAllocatorType = OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    device_id: int = 0
    mem_type: OrtMemType = OrtMemType.DEFAULT
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0

    def __post_init__(self) -> None:
        require_cpu(self.name)

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        require_cpu(OrtMemoryInfoDeviceType(device_type).name)
        return OrtMemoryInfo("Cpu", allocator_type, device_id, OrtMemType.DEFAULT, mem_type)


class OrtArenaCfg:
    """Settings for ONNX Runtime's allocator. Shohin plans its memory when it compiles."""

    _IN_ORDER = (
        *("max_mem", "arena_extend_strategy"),
        *("initial_chunk_size_bytes", "max_dead_bytes_per_chunk"),
    )

    def __init__(self, *settings: Any) -> None:
        named = settings and isinstance(settings[0], Mapping)
        vars(self).update(settings[0] if named else zip(self._IN_ORDER, settings, strict=True))


@dataclass(frozen=True)
class OrtHardwareDevice:
    type: OrtHardwareDeviceType = OrtHardwareDeviceType.CPU
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    ep_name: str = CPU
    ep_vendor: str = "Shohin"
    ep_metadata: dict[str, str] = field(default_factory=dict)
    ep_options: dict[str, str] = field(default_factory=dict)
    device: OrtHardwareDevice = field(default_factory=OrtHardwareDevice)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo:
        return OrtMemoryInfo(device_mem_type=memory_type)
