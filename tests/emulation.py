"""Builds and runs C programs for a system: natively where it is this one, else under qemu-user."""

import atexit
import platform
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest


def toolchain(architecture, cpu=None):
    """The C compiler's command and the prefix that runs its programs, or a skip."""
    if architecture == platform.machine():
        compiler, runner = ["cc"], []
    else:
        compiler = [f"{architecture}-linux-gnu-gcc", "-static"]
        runner = [f"qemu-{architecture}", *(["-cpu", cpu] if cpu else [])]
    for tool in (compiler[0], *runner[:1]):
        if shutil.which(tool) is None:
            pytest.skip(f"{tool} is not installed, so {architecture} programs cannot be tested")
    return [*compiler, "-O1", "-Wall", "-Wextra", "-Werror"], runner


@cache
def _server(architecture):
    compiler, runner = toolchain(architecture)
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    program = Path(folder.name, "call_server")
    subprocess.run(
        [*compiler, Path(__file__).with_name("call_server.c"), "-o", program], check=True
    )
    process = subprocess.Popen([*runner, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    atexit.register(process.communicate)
    return process


def _owner(array):
    """The whole allocation, so that a write outside a view comes back too."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ravel("K").view(np.uint8)


def emulated_call(architecture, image, entry, arrays, task, thread):
    server, owners = _server(architecture), [_owner(array) for array in arrays]
    server.stdin.write(struct.pack("<5q", len(image), entry, task, thread, len(arrays)) + image)
    for array, owner in zip(arrays, owners, strict=True):
        offset = array.ctypes.data - owner.ctypes.data
        server.stdin.write(struct.pack("<2q", owner.size, offset) + owner.tobytes())
    server.stdin.flush()
    reply = server.stdout.read(8)
    if not reply:
        _server.cache_clear()
        pytest.fail(f"the emulated code ended with status {server.wait()}")
    for owner in owners:
        contents = np.frombuffer(server.stdout.read(owner.size), np.uint8)
        if not np.array_equal(owner, contents):
            owner[...] = contents
    return struct.unpack("<q", reply)[0]
