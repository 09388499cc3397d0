"""What cannot fit is refused with its size, whatever it is that confines the process."""

import signal

import numpy as np
import pytest

import shohin
from shohin.runtime import limits
from tests import networks

MEBIBYTE = 1 << 20


@pytest.fixture
def confine(tmp_path, monkeypatch):
    """Stands in for the system's files: a machine of 1 GiB, with 100 MiB of swap."""

    def write(membership, files):
        machine = "MemTotal:  1048576 kB\nSwapTotal:  102400 kB\nHugePages_Total: 0\n"
        for name, text in {"machine": machine, "membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}")
        monkeypatch.setattr(limits, "_MACHINE", tmp_path / "machine")
        monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(limits, "_GROUPS", tmp_path)

    return write


@pytest.mark.parametrize(
    ("membership", "files", "mebibytes"),
    [
        ("0::/", {}, 1124),
        ("0::/", {"memory.max": 200 * MEBIBYTE}, 300),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 64 * MEBIBYTE}, 164),
        ("0::/a", {"a/memory.max": 64 * MEBIBYTE, "a/memory.swap.max": 0}, 64),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 50 * MEBIBYTE}, 150),
        ("4:memory:/hidden", {"memory/memory.memsw.limit_in_bytes": 70 * MEBIBYTE}, 70),
    ],
)
def test_control_groups_limit_memory(confine, membership, files, mebibytes):
    confine(membership, files)
    assert limits.memory() == mebibytes * MEBIBYTE


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a", {"a/cpu.max": "max 100000"}, 8),
        ("0::/a", {"a/cpu.max": "250000 100000"}, 3),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
        ("1:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": 50, "cpu/cpu.cfs_period_us": 100}, 1),
    ],
)
def test_control_groups_limit_threads(confine, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: set(range(8)))
    confine(membership, files)
    assert limits.cores() == cores


def test_a_call_is_refused_for_the_sum_of_its_parts(confine):
    text = """net (float[1] x) => (float[150, 1048576] y) {
        shape = Constant<value = int64[2] {150, 1048576}>()
        y = Expand(x, shape)
    }"""
    confine("0::/", {})
    with pytest.raises(shohin.MemoryBudgetError, match=r"needs 1,200 MiB.*may have 1,124 MiB"):
        shohin.load(networks.model_bytes(text)).run(np.ones(1, np.float32))


def test_training_without_a_budget_is_refused_too(confine, monkeypatch):
    monkeypatch.setattr("shohin.runtime.memory.resident", lambda: 1200 * MEBIBYTE)
    confine("0::/", {})
    with pytest.raises(shohin.MemoryBudgetError, match=r"training needs 1,20\d MiB.*memory="):
        shohin.Trainer(networks.dense()).step(np.ones((8, 200)), np.arange(8))


@pytest.mark.parametrize("huge", ["ConstantOfShape(shape)", "Tile(pair, shape)"])
def test_a_huge_constant_is_refused_before_it_is_folded(huge):
    text = f"""net (float[1] x) => (float[1] y) {{
        shape = Constant<value = int64[2] {{1000000, 500000}}>()
        pair = Constant<value = float[1, 2] {{1, 2}}>()
        huge = {huge}
        total = ReduceSum<keepdims = 0>(huge)
        y = Add(x, total)
    }}"""
    with pytest.raises(shohin.MemoryBudgetError, match=r"a constant of .* needs [\d,]+ MiB"):
        shohin.load(networks.model_bytes(text)).run(np.ones(1, np.float32))


def test_a_loop_without_end_can_be_interrupted_and_a_long_one_ends():
    text = """net (int64 turns, float x) => (float y) {
        yes = Constant<value = bool {1}>()
        y = Loop(turns, yes, x)<body = body (int64 i, bool go, float v) => (bool on, float w) {
            on = Identity(go)
            one = Constant<value = float {1}>()
            w = Add(v, one)
        }>
    }"""
    model = shohin.load(networks.model_bytes(text), threads=1)
    assert model.run([np.int64(100_000), np.float32(0)])["y"] == 100_000
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            model.run([np.int64(2**62), np.float32(0)])
    finally:
        signal.signal(signal.SIGALRM, before)
    assert model.run([np.int64(3), np.float32(1)])["y"] == 4


def test_a_loop_of_heavy_steps_returns_to_python_often():
    text = """net (int64 turns, float[256, 256] x) => (float[256, 256] y) {
        yes = Constant<value = bool {1}>()
        y = Loop(turns, yes, x)<body = body (int64 i, bool go, float[256, 256] v)
                                    => (bool on, float[256, 256] u) {
            on = Identity(go)
            t = MatMul(v, w)
            u = Tanh(t)
        }>
    }"""
    model, calls = shohin.load(networks.model_bytes(text, w=(256, 256)), threads=1), []
    model.run([np.int64(1), x := np.ones((256, 256), np.float32)])
    for executable in model._first.workspace.executables:
        executable._driver = lambda *a, real=executable._driver: calls.append(0) or real(*a)
    model.run([np.int64(200), x])
    assert len(calls) > 3  # Ctrl-C takes effect between them.
