"""From generated functions to object files."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from llvmlite import binding
from llvmlite.binding import ffi

from shohin.backend.codegen.processors import Processor, processor_of
from shohin.forking import no_fork
from shohin.runtime import limits

if TYPE_CHECKING:
    from shohin.backend.codegen.target import Target

_MOST_THREADS = 4  # Python cannot write functions faster than these compile them.
_WORKING_BYTES = 64 << 20  # Several times what a kernel takes, as other threads allocate too.

_idle_machines: dict[Processor, list[Any]] = {}


def _new_machine(target: Processor) -> Any:
    if target.triple.startswith(platform.machine()):  # The others would take 10 MiB more.
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
    else:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


@contextmanager
def _parsed(text: str, target: Processor) -> Iterator[tuple[Any, Any]]:
    """A module, in a context and with a target machine that no other thread is using."""
    limits.require_addresses(_WORKING_BYTES, "compiling")
    idle = _idle_machines.setdefault(target, [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with (
        binding.create_context() as context,
        binding.parse_assembly(header + text, context) as module,
    ):
        module.verify()  # LLVM ends the process on anything it has not verified.
        yield machine, module
    idle.append(machine)


def object_for(text: str, target: Processor) -> bytes:
    # llvmlite locks around every call, though LLVM needs no lock between separate contexts and
    # machines. Where the bare function can be reached, the slow part runs in parallel.
    emit = getattr(ffi.lib.LLVMPY_TargetMachineEmitToMemory, "_cfn", None)
    with _parsed(text, target) as (machine, module), ffi.OutputString() as error:
        if emit is None:
            return bytes(machine.emit_object(module))
        if not (buffer := emit(machine, module, 1, error)):
            raise RuntimeError(str(error))
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        contents = ctypes.string_at(start, size)
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
        return contents


def compile_objects(texts: Iterable[str], target: Target) -> list[bytes]:
    """Each text starts compiling as soon as it has been written."""
    with no_fork(), ThreadPoolExecutor(min(limits.cores(), _MOST_THREADS)) as pool:
        return list(pool.map(lambda text: object_for(text, processor_of(target)), texts))


def compile_object(text: str, target: Target) -> bytes:
    with no_fork():
        return object_for(text, processor_of(target))


def compile_assembly(text: str, target: Target) -> str:
    with no_fork(), _parsed(text, processor_of(target)) as (machine, module):
        return str(machine.emit_assembly(module))
