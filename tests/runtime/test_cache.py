"""The cache may be damaged, shared or unwritable, and the answer is still right."""

import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

import shohin
from shohin.compiler import identity
from shohin.runtime import cache
from tests import networks
from tests.runtime.test_model import X, expected
from tests.support import assert_close

SCRIPT = """
import sys, numpy as np, shohin
y = shohin.load(sys.argv[1]).run(np.ones((2, 200), np.float32))["y"]
print(float(y.sum()), *{"llvmlite", "onnx", "shohin.ir"} & sys.modules.keys())
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOHIN_CACHE", str(tmp_path / "cache"))
    (tmp_path / "net.onnx").write_bytes(networks.dense())
    return tmp_path / "net.onnx"


def start(path):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, path], stdout=subprocess.PIPE, text=True)


def test_processes_share_it_and_a_cached_start_imports_no_compiler(path):
    cold = [process.communicate()[0].split() for process in [start(path), start(path)]]
    total, *imported = start(path).communicate()[0].split()
    assert not imported and any("llvmlite" in each for each in cold)
    assert {each[0] for each in cold} == {total}
    assert float(total) == pytest.approx(expected(np.ones((2, 200), np.float32)).sum(), rel=1e-5)
    assert cache.cache_folder().stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("suffix", [".entry", ".weights"])
@pytest.mark.parametrize("damage", ["overwritten", "cut", "removed"])
def test_damage_means_compiling_again(path, suffix, damage):
    shohin.load(path).run(X)
    files = list(cache.cache_folder().glob("*" + suffix))
    assert files
    for file in files:
        contents = file.read_bytes()
        half = contents[: len(contents) // 2]
        file.write_bytes(half if damage == "cut" else half.ljust(len(contents), b"\x3f"))
        if damage == "removed":
            file.unlink()
    assert_close(shohin.load(path).run(X)["y"], expected())


def test_only_private_files_are_trusted(path):
    cache.save_entry("key", b"code")
    file = cache.cache_folder() / "key.entry"
    assert file.stat().st_mode & 0o777 == 0o600 and cache.load_entry("key", file.parent) == b"code"
    file.chmod(0o666)
    assert cache.load_entry("key", file.parent) is None


def test_small_weights_that_a_power_cut_left_as_zeros_are_noticed(path):
    name = cache.save_weights(memoryview(b"weights")).name
    file = cache.cache_folder() / f"{name}.weights"
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    assert cache.load_weights(name, 7, file.parent) is not None
    file.write_bytes(bytes(7))
    os.utime(file, ns=times)
    assert cache.load_weights(name, 7, file.parent) is None


@pytest.mark.parametrize("trouble", ["a file in its place", "open to others"])
def test_an_unusable_folder_is_passed_over(path, trouble):
    folder = path.parent / "cache" / f"user-{os.geteuid()}"
    if trouble == "open to others":
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    else:
        folder.parent.touch()
    assert_close(shohin.load(path).run(X)["y"], expected())
    assert not cache.cache_folder().is_relative_to(path.parent)


def test_a_replaced_file_is_a_new_model_and_the_old_one_lives_on(path):
    shohin.load(path).run(X)
    old = shohin.load(path)
    path.with_suffix(".new").write_bytes(networks.dense(seed=1))
    path.with_suffix(".new").replace(path)
    assert_close(shohin.load(path).run(X)["y"], expected(seed=1))
    assert_close(old.run(X[:2])["y"], expected(X[:2]))


def test_a_file_written_over_is_noticed(path):
    os.utime(path, (1, 1))
    model = shohin.load(path)
    path.write_bytes(networks.dense(seed=1))
    with pytest.raises(shohin.ModelError, match="has changed"):
        model.run(X)
    assert_close(shohin.load(path).run(X)["y"], expected(seed=1))


def test_shapes_share_their_weights_and_the_folder_is_bounded(path, monkeypatch):
    model = shohin.load(path)
    for rows in (2, 3, 4):
        model.run(X[:rows])
    assert len(list(cache.cache_folder().glob("*.weights"))) == 1
    monkeypatch.setattr(cache, "MOST_FILES", 2)
    monkeypatch.setattr(cache, "_RECENT_SECONDS", -5)
    monkeypatch.setattr(cache, "_next_pruning", 0.0)
    assert_close(shohin.load(networks.dense(seed=1)).run(X)["y"], expected(seed=1))
    monkeypatch.setattr(cache, "_next_pruning", 0.0)
    cache.prune()
    assert_close(model.run(X)["y"], expected())
    assert len(list(cache.cache_folder().iterdir())) == 2


def test_a_file_written_over_with_its_size_and_time_kept_is_noticed(path):
    os.utime(path, (1, 1))
    model = shohin.load(path)
    path.write_bytes(networks.dense(seed=1))
    os.utime(path, (1, 1))
    with pytest.raises(shohin.ModelError, match="has changed"):
        model.run(X)


def test_a_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_SETTLING_NANOSECONDS", 0)
    (file := tmp_path / "large").write_bytes(bytes(1 << 20))
    first = identity.file_digest(file)
    with monkeypatch.context() as patch:
        patch.setattr(hashlib, "file_digest", None)
        assert identity.file_digest(file) == first == hashlib.sha256(bytes(1 << 20)).hexdigest()
    file.write_bytes(b"\1" * (2 << 20))
    assert identity.file_digest(file) != first


FORKING = """
import os, signal, sys, threading, time, numpy as np, shohin
def work(): shohin.load(sys.argv[1]).run(np.ones((2, 200), np.float32))
threading.Thread(target=work).start()
while sys.argv[2] not in sys.modules:
    time.sleep(0.001)
if not os.fork():
    signal.alarm(60)
    work()
    os._exit(0)
sys.exit(bool(os.wait()[1]))
"""


@pytest.mark.parametrize("importing", ["shohin.model", "onnx"])
def test_a_fork_during_the_first_compile_can_compile_too(path, importing):
    assert subprocess.run([sys.executable, "-c", FORKING, path, importing]).returncode == 0


def test_another_users_files_are_not_trusted(path, monkeypatch):
    cache.save_entry("key", b"code")
    shelf, real = cache.cache_folder(), os.fstat
    for owner, loaded in ((0, b"code"), (os.geteuid() + 1, None)):

        def owned(descriptor, owner=owner):
            fields = list(real(descriptor))
            return os.stat_result([*fields[:4], owner, *fields[5:]])

        monkeypatch.setattr(os, "fstat", owned)
        assert cache.load_entry("key", shelf) == loaded
