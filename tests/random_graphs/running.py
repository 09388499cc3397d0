"""Compiles and runs a random case under each setting."""

import os
from unittest import mock

import numpy as np

from shohin.backend.kernels.kernel import Machine
from shohin.compiler.assembly import raw_bytes
from tests.engine import build
from tests.native import NATIVE_TARGETS
from tests.random_graphs.judge import complaint, expectations


class EagerMachine(Machine):
    """Cuts even small work into tasks, so that small graphs test the cutting."""

    def task_count(self, cycles, most):
        return super().task_count(cycles * 1000, most)


def settings(seed):
    """(target, threads, skipped rewrites). Two for each seed, which differ in all three."""
    names = list(NATIVE_TARGETS)
    return [
        (names[(seed // 2 + turn) % len(names)], 1 + (seed + turn) % 2, skipped)
        for turn, skipped in enumerate(["", "all"])
    ]


def compiled_results(case, target, threads, skipped):
    with (
        mock.patch.dict(os.environ, SHOHIN_SKIP_REWRITES=skipped),
        mock.patch("tests.engine.Machine", EagerMachine),
    ):
        executable, session = build(case.graph, threads, NATIVE_TARGETS[target])
    calls = []
    for litter in (0xFF, 0x41):  # No result may depend on what the arena held before.
        np.asarray(session.arena)[:] = litter
        for name, array in case.variables.items():
            np.asarray(session.variable(name, array.nbytes))[:] = raw_bytes(array)
        for port, argument in zip(executable.inputs, case.arguments, strict=True):
            port[...] = argument
        executable.run()
        after = {
            name: session.variables[name].array(array.shape, array.dtype)
            for name, array in case.variables.items()
        }
        calls.append(
            [each.copy() for each in (*executable.outputs, *map(after.get, case.graph.updates))]
        )
        for name in after.keys() - case.graph.updates.keys():
            assert after[name].tobytes() == case.variables[name].tobytes(), f"{name} was changed"
    for number, (first, second) in enumerate(zip(*calls, strict=True)):
        assert first.tobytes() == second.tobytes(), f"result {number} differs between two calls"
    return calls[0]


def problem(case, setting):
    return complaint(compiled_results(case, *setting), expectations(case))
