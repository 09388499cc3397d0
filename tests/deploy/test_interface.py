"""The C interface of an export, and its thread pool, on both architectures."""

import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from shohin import ops
from shohin.backend.codegen.cpus import CPUS, named_target
from shohin.ir.core import origin
from shohin.ir.graphs import Graph
from shohin.ops.random import call_key, uniform
from tests.deploy.exports import Program, export_graph
from tests.emulation import toolchain

AWKWARD_NAME = 'in"dex */ \\ ??/ é $name'
every_architecture = pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])


def baseline(architecture):
    return named_target(f"{architecture}-linux")


def lookup_graph():
    index = ops.argument([1], np.int64, AWKWARD_NAME)
    with origin("Gather 'embedding'"):
        return Graph((index,), (ops.gather(ops.constant(np.arange(10_000, dtype="f4")), index),))


@every_architecture
def test_two_models_threads_state_and_mistakes(architecture, tmp_path):
    x, total = ops.argument([200_000], np.int32), ops.variable("total", [200_000], np.int32)
    # Reversing makes each thread read what another wrote in the step before.
    turned = ops.gather(x + total, ops.constant(np.arange(200_000)[::-1]), check=False)
    counter = Graph((x,), (ops.flip(turned, 0),), {"total": x + total})
    ones = {"total": np.ones(200_000, np.int32)}
    layout = export_graph(counter, baseline(architecture), tmp_path, 4, ones, "counter")
    assert max(step.amount for step in layout.programs["run"].steps) >= 4
    export_graph(lookup_graph(), baseline(architecture), tmp_path, name="lookup")
    finished = Program(tmp_path, architecture, source=Path(__file__).with_name("interface.c"))()
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines() == [
        AWKWARD_NAME,
        "Gather 'embedding': an index is out of range: expected -10000 to 9999",
    ]


def symbols(elf):
    """(name, binding, section) for each named symbol, and the flags of all the sections."""
    table, count = struct.unpack_from("<Q", elf, 0x28)[0], struct.unpack_from("<H", elf, 0x3C)[0]
    sections = [struct.unpack_from("<IIQQQQII", elf, table + 64 * each) for each in range(count)]
    ((*_, start, size, strings, _),) = (each for each in sections if each[1] == 2)
    names = elf[sections[strings][4] :]
    listed = [
        (names[name : names.index(0, name)].decode(), info >> 4, section)
        for name, info, _, section in struct.iter_unpack("<IBBH16x", elf[start : start + size])
        if name
    ]
    return listed, [each[2] for each in sections]


@pytest.mark.parametrize(("system", "cpu"), [(each, cpu) for each in CPUS for cpu in CPUS[each]])
def test_the_object_needs_nothing_and_exports_only_its_prefix(system, cpu, tmp_path, capfd):
    export_graph(lookup_graph(), named_target(system, cpu), tmp_path, name="net")
    listed, flags = symbols((tmp_path / "net.o").read_bytes())
    assert [name for name, _, section in listed if section == 0] == []
    exported = {name for name, binding, _ in listed if binding}
    assert exported == {"net_init", "net_run", "net_share", "net_work", "net_stop"}
    assert not any(each & 1 for each in flags)  # Nothing is writable.
    assert capfd.readouterr().err == ""  # Where LLVM complains of a name that it does not know.
    compiler, _ = toolchain(system.removesuffix("-linux"))
    subprocess.run([*compiler, "-fsyntax-only", "example.c"], cwd=tmp_path, check=True)


def test_the_header_is_valid_in_cplusplus(tmp_path):
    if shutil.which("c++") is None:
        pytest.skip("c++ is not installed")
    export_graph(lookup_graph(), named_target("x86_64-linux"), tmp_path)
    command = ["c++", "-Wall", "-Werror", "-fsyntax-only", "-x", "c++", "example.c"]
    assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 0


def test_a_newer_processors_code_is_refused_on_an_older_one(tmp_path):
    if not toolchain("aarch64")[1]:
        pytest.skip("choosing the processor takes qemu")
    export_graph(lookup_graph(), named_target("aarch64-linux", "cortex-a76"), tmp_path, 2)
    index, like = np.array([7]), np.zeros(1, "f4")
    assert Program(tmp_path, "aarch64", "cortex-a76").infer([index], [like]) == [7]
    finished = Program(tmp_path, "aarch64", "cortex-a53")("model.weights", "input0.bin", "out.bin")
    assert finished.returncode == 1
    assert "newer processor" in finished.stderr


def test_each_call_draws_new_random_numbers(tmp_path):
    x = ops.argument([4], np.float32)
    export_graph(Graph((x,), (x + uniform(call_key(), [4]),)), baseline("x86_64"), tmp_path)
    zeros = np.zeros((3, 4), "f4")
    (drawn,) = Program(tmp_path, "x86_64").infer([zeros], [zeros])
    assert len(np.unique(drawn)) == drawn.size


def test_the_example_explains_bad_files(tmp_path):
    export_graph(lookup_graph(), baseline("x86_64"), tmp_path)
    example = Program(tmp_path, "x86_64")
    good, short, stray = example.files([np.int64(1), np.int32(1), np.int64(10**6)])
    for arguments, status, words in [
        (["model.weights", good], 2, "usage"),
        (["missing", good, "out"], 1, "missing: No such file"),
        ([good, good, "out"], 1, "belong to another object"),
        (["model.weights", short, "out"], 1, "expected 1 x 8 bytes of int64"),
        (["model.weights", stray, "out"], 1, "out of range"),
        (["--state", good, "model.weights", good, "out"], 1, "not this model's state"),
        (["--train", "state", "model.weights", good], 1, "without a training step"),
    ]:
        finished = example(*arguments)
        assert (finished.returncode, words in finished.stderr) == (status, True), finished.stderr
        assert not (tmp_path / "out").exists()
