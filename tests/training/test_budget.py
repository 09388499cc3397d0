"""The budget holds for every process, from a first start to the export."""

import json
import os
import sys

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_equal

import shohin
from benchmarks.memory import sampled
from shohin.compiler.bundles import Choices, Paging
from shohin.compiler.search import Search
from shohin.runtime import abi
from shohin.sizes import MEBIBYTE, parse_size
from shohin.training.trainer import session_of
from tests import networks
from tests.support import assert_close

SCRIPT = """
import json, logging, sys, numpy as np, shohin
folder, budget = sys.argv[1], int(sys.argv[2]) or None
warnings, handler = [], logging.Handler()
handler.emit = lambda record: warnings.append(record.getMessage())
logging.getLogger("shohin").addHandler(handler)
random = np.random.default_rng(0)
x, y = random.standard_normal((4, 3, 32, 32), np.float32), random.integers(0, 6, 4)
try:
    trainer = shohin.Trainer(folder + "/net.onnx", memory=budget, batch_size=4, threads=2)
    losses = [trainer.step(x, y) for _ in range(3)] + [trainer.step(x[:3], y[:3])]
except shohin.MemoryBudgetError as error:
    sys.exit(print(json.dumps({"minimum": error.minimum, "message": str(error)})))
trainer.evaluate((x, y))
trainer.export(f"{folder}/{budget}.onnx")
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) * 1024
report = {"own": peak, "losses": losses, "warnings": " ".join(warnings)}
print(json.dumps(trainer.plan.as_dict() | report))
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Trains 20 MiB of weights in a process of its own, whose compilers are its children."""
    folder = tmp_path_factory.mktemp("budget")
    (folder / "net.onnx").write_bytes(networks.classifier(side=32, width=256, depth=9))

    def run(budget):
        environment = os.environ | {"SHOHIN_CACHE": str(folder / "cache")}
        printed, peak = sampled([sys.executable, "-c", SCRIPT, folder, str(budget)], environment)
        return json.loads(printed) | {"sampled": peak, "export": folder / f"{budget or None}.onnx"}

    return run


def test_the_stated_minimum_holds_from_a_warm_cache_and_changes_no_result(train):
    refused = train(1 << 20)
    least = refused["minimum"]
    assert f"{least >> 20}MiB" in refused["message"] and "head" in refused["message"]
    free, first, tight = train(0), train(least), train(least)
    assert "compiling took" in first["warnings"] and "shohin prepare" in first["warnings"]
    assert first["sampled"] > least >= tight["sampled"] and "compiling" not in tight["warnings"]
    # The weights, their gradients and two moments alone would take 80 MiB.
    assert tight["own"] <= tight["peak"] <= least < free["own"] - 80 * MEBIBYTE
    assert "weights" in tight["paged_kinds"] and tight["written"] >= tight["paged"] > 70 * MEBIBYTE
    np.testing.assert_allclose(tight["losses"], free["losses"], rtol=1e-3)
    for plan in (free, tight):
        assert plan["own"] <= plan["peak"] <= 1.1 * plan["own"]
        assert sum(plan["by_kind"].values()) == plan["peak"]
    x = {"x": np.random.default_rng(1).standard_normal((1, 3, 32, 32), np.float32)}
    exported = [onnxruntime.InferenceSession(each["export"]).run(None, x) for each in (tight, free)]
    assert_close(exported[0][0], exported[1][0], 1e-2)


def test_a_budget_that_holds_the_compiler_holds_from_an_empty_cache(train):
    budget = 128 * MEBIBYTE
    run = train(budget)
    assert run["sampled"] <= budget and "compiling" not in run["warnings"]
    assert run["compile_peak"] is not None and run["paged"]


@pytest.fixture
def paged(monkeypatch, tmp_path):
    """Makes trainers that take a step in the given way, whatever their budget."""

    def make(model, choices, paging, **options):
        monkeypatch.setattr(Search, "within", lambda search, *_: search.candidate(choices, paging))
        monkeypatch.setenv("SHOHIN_CACHE", str(tmp_path / f"cache-{paging.value}"))
        trainer = shohin.Trainer(model, memory="64GiB", threads=2, **options)
        session_of(trainer).model.isolated = False
        return trainer

    return make


@pytest.mark.parametrize(
    ("choices", "options"),
    [
        (Choices(), {"optimizer": shohin.SGD(0.1, 0.9), "clip_norm": 0.1}),
        (Choices(2, hoist=False, segments=2), {}),
        (Choices(4), {"train": "last:2"}),
    ],
)
def test_paging_changes_no_bit_and_a_bad_step_changes_nothing(paged, tmp_path, choices, options):
    model, random = networks.classifier(side=56, width=72, depth=3), np.random.default_rng(0)
    x, y = random.standard_normal((8, 3, 56, 56), np.float32), random.integers(0, 6, 8)
    results = []
    for paging in (Paging.NOTHING, ~Paging.NOTHING):
        trainer = paged(model, choices, paging, **options)
        losses = [trainer.step(x, y)]
        if paging:
            with pytest.raises(shohin.InputError, match="left as they were"):
                trainer.step(x * np.float32(5e37), y)
        losses += [trainer.step(x[:5], y[:5]), trainer.evaluate((x, y)).loss]
        trainer.export(tmp_path / "tuned.onnx")
        assert bool(trainer.plan.written) == bool(paging)
        results.append((losses, trainer.weights(), (tmp_path / "tuned.onnx").read_bytes()))
    assert_equal(*results)


@pytest.mark.parametrize("train", ["all", "head", "lora:2"])
def test_an_export_from_a_pattern_is_the_formats_own(tmp_path, train):
    """LoRA's factors are not stored as they are, so it has no pattern, and takes the usual way."""
    model, (x, y) = networks.classifier(), networks.images(8)
    trainer = shohin.Trainer(model, train=train, classes=7)
    trainer.step(x, y)
    trainer.export(tmp_path / "plain.onnx")
    budgeted = shohin.Trainer(model, train=train, classes=7, memory="64GiB")
    session_of(budgeted).model.isolated = False
    budgeted.step(x, y)
    budgeted.set_weights(trainer.weights())
    budgeted.export(tmp_path / "budgeted.onnx")
    assert (tmp_path / "budgeted.onnx").read_bytes() == (tmp_path / "plain.onnx").read_bytes()


def test_a_disk_that_fails_in_a_step_is_not_passed_over(paged):
    trainer = paged(networks.classifier(width=32), Choices(), Paging.OPTIMISER)
    trainer.step(*networks.images(8))
    moments = next(iter(session_of(trainer)._workspace.on_disk.values()))
    os.ftruncate(moments.address >> abi.OFFSET_BITS, 0)
    with pytest.raises(shohin.CheckpointError, match="failed while weights were paged"):
        trainer.step(*networks.images(8))
    with pytest.raises(shohin.CheckpointError, match="are lost"):
        trainer.weights()


def test_a_batch_that_cannot_exist_is_refused_before_any_planning(monkeypatch):
    monkeypatch.setattr(Search, "fastest", None)
    with pytest.raises(shohin.MemoryBudgetError, match="one batch needs"):
        shohin.Trainer(networks.dense(), batch_size=10**9).plan  # noqa: B018


def test_sizes():
    sizes = ["128MiB", "128 mib", "128M", 128 << 20, "0.125GiB"]
    assert {parse_size(each) for each in sizes} == {128 << 20} and parse_size("2GB") == 2 * 10**9
    for wrong in ("lots", "-1MiB", 0, "12 parsecs"):
        with pytest.raises(shohin.InputError, match="128MiB"):
            parse_size(wrong)


def test_a_cached_way_is_passed_over_once_the_process_has_outgrown_it(monkeypatch):
    def plan(resident):
        monkeypatch.setattr("shohin.runtime.memory.resident", lambda: resident * MEBIBYTE)
        trainer = shohin.Trainer(networks.classifier(side=64, depth=3), memory="100MiB")
        session_of(trainer).model.isolated = False
        return trainer.plan

    roomy = plan(10)
    crowded = plan(100 - 4 - roomy.arena // 2 // MEBIBYTE)
    assert crowded.arena < roomy.arena and crowded.peak <= 100 * MEBIBYTE
