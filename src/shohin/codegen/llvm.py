"""From a generated function to an object file."""

from __future__ import annotations

import os
import threading
from functools import cache
from typing import Any

from llvmlite import binding

from shohin.codegen.target import Target

# A fork in the middle of a compilation would leave LLVM's own lock held in the child.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@cache
def _machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.is_x86 and target.vector_bytes == 64:
        features.append("-prefer-256-bit")
    if target.features & {"avxvnni", "avx512vnni"}:
        features.append("+fast-dpwssd")
    if target.cpu in ("generic", "cortex-a53") and not target.is_x86:
        features.append("+fix-cortex-a53-835769")
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small"
    )


def _emit(text: str, target: Target, assembly: bool) -> Any:
    with _lock, binding.create_context() as context:
        machine = _machine(target)
        header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        with binding.parse_assembly(header + text, context) as module:
            module.verify()  # LLVM ends the process on anything it has not verified.
            return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def compile_object(text: str, target: Target) -> bytes:
    return bytes(_emit(text, target, assembly=False))


def compile_assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, assembly=True))
