"""The budget holds for a whole process, from its first start to its export."""

import json
import subprocess
import sys

import numpy as np
import pytest

import shohin
from shohin.sizes import parse_size
from tests import networks

SCRIPT = """
import json, sys, numpy as np, shohin
folder, budget = sys.argv[1], int(sys.argv[2]) or None
random = np.random.default_rng(0)
x, y = random.standard_normal((4, 3, 48, 48), np.float32), random.integers(0, 6, 4)
try:
    trainer = shohin.Trainer(folder + "/net.onnx", memory=budget, batch_size=4, threads=2)
    losses = [trainer.step(x, y) for _ in range(3)] + [trainer.step(x[:3], y[:3])]
except shohin.MemoryBudgetError as error:
    sys.exit(print(json.dumps({"minimum": error.minimum, "message": str(error)})))
trainer.evaluate((x, y))
trainer.export(folder + "/tuned.onnx")
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
print(json.dumps(trainer.plan.as_dict() | {"measured": peak, "losses": losses}))
"""


def test_the_stated_minimum_works_and_changes_no_result(tmp_path):
    (tmp_path / "net.onnx").write_bytes(networks.classifier(side=48, width=128, depth=12))

    def train(budget):
        command = [sys.executable, "-c", SCRIPT, tmp_path, str(budget)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    refused = train(1 << 20)
    assert f"{refused['minimum'] >> 20}MiB" in refused["message"] and "head" in refused["message"]
    free, tight = train(0), train(refused["minimum"])
    assert tight["peak"] <= refused["minimum"] < 0.6 * free["peak"]
    assert tight["micro_batch"] == 1 and tight["recomputed_segments"] > 1
    np.testing.assert_allclose(tight["losses"], free["losses"], rtol=1e-3)
    for plan in (free, tight):
        assert plan["measured"] <= plan["peak"] <= 1.1 * plan["measured"]
        assert sum(plan["by_kind"].values()) == plan["peak"]


def test_sizes():
    sizes = ["128MiB", "128 mib", "128M", 128 << 20, "0.125GiB"]
    assert {parse_size(each) for each in sizes} == {128 << 20} and parse_size("2GB") == 2 * 10**9
    for wrong in ("lots", "-1MiB", 0, "12 parsecs"):
        with pytest.raises(shohin.InputError, match="128MiB"):
            parse_size(wrong)
