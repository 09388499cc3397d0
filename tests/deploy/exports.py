"""Builds an export's example with a C compiler, and runs it on arrays."""

import subprocess

import numpy as np
from click.testing import CliRunner

from shohin.backend.kernels.kernel import Machine
from shohin.cli import main
from shohin.compiler.assembly import assemble
from shohin.compiler.pipeline import plan_graph
from shohin.deploy.files import write_export
from shohin.deploy.layout import Deployment, Entry, Layout
from shohin.specs import TensorSpec
from tests.emulation import toolchain
from tests.engine import in_memory


class Program:
    """A C program linked with the objects in a folder."""

    def __init__(self, folder, architecture, cpu=None, source="example.c"):
        compiler, self.runner = toolchain(architecture, cpu)
        self.folder = folder
        objects = sorted(folder.glob("*.o"))
        command = [*compiler, "-std=c99", "-I.", source, *objects, "-lpthread", "-o", "example"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert (built.returncode, built.stderr) == (0, "")

    def __call__(self, *arguments):
        command = [*self.runner, "./example", *arguments]
        return subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=300, check=False
        )

    def files(self, arrays):
        names = [f"input{number}.bin" for number in range(len(arrays))]
        for name, array in zip(names, arrays, strict=True):
            (self.folder / name).write_bytes(np.asarray(array).tobytes())
        return names

    def infer(self, inputs, like, *options, weights="model.weights"):
        """The outputs, in the shapes and types of those in `like`."""
        names = [f"output{number}.bin" for number in range(len(like))]
        finished = self(*options, weights, *self.files(inputs), *names)
        assert finished.returncode == 0, finished.stderr
        return [
            np.fromfile(self.folder / name, each.dtype).reshape(each.shape)
            for name, each in zip(names, like, strict=True)
        ]

    def train(self, state, arrays):
        """The loss of each step."""
        finished = self("--train", state, "model.weights", *self.files(arrays))
        assert finished.returncode == 0, finished.stderr
        return [float(line) for line in finished.stdout.split()]


def export_graph(graph, target, folder, threads=1, variables=None, name="model"):
    program = assemble(plan_graph(graph, Machine(target, threads)), in_memory)
    inputs, outputs = (
        [
            TensorSpec(
                getattr(each.operation, "name", "") or f"{kind}{number}", each.shape, each.dtype
            )
            for number, each in enumerate(values)
        ]
        for kind, values in (("x", graph.inputs), ("y", graph.outputs))
    )
    entry = Entry(program, inputs, outputs)
    layout = Layout(Deployment(target, entry, initial=variables or {}))
    write_export(layout, folder, name)
    return layout


def shohin(*arguments, status=0):
    """What the command prints."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def compiled(model, folder, architecture, *options, arm="cortex-a53"):
    """The example of a model's export, for this Arm processor or for any x86-64."""
    toolchain(architecture)
    cpu = arm if architecture == "aarch64" else None
    target = ["--target", f"{architecture}-linux", *(["--cpu", cpu] if cpu else [])]
    shohin("compile", model, "-o", folder, *target, *options)
    return Program(folder, architecture, cpu)
