"""Whether a budget holds for all processes together, and what it costs in time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import models
from benchmarks.tables import header, milliseconds, row

# Each is a budget in MiB, and whether the cache is empty at the start.
BUDGETS = {
    "mobilenetv2": [(128, True), (72, False), (66, False)],
    "resnet18": [(160, True), (96, False)],
}
_TRAINING = """
import json, sys, tempfile
import numpy as np
import shohin
x, y = np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32), np.arange(8)
trainer = shohin.Trainer(sys.argv[1], memory=sys.argv[2] or None, threads=2)
losses = [trainer.step(x, y) for _ in range(3)]
trainer.evaluate((x, y))
with tempfile.TemporaryDirectory() as folder:
    trainer.export(folder + "/tuned.onnx")
print(json.dumps(trainer.plan.as_dict() | {"losses": losses}))
"""


def _family(process):
    with suppress(OSError):
        tasks = Path(f"/proc/{process}/task").iterdir()
        children = [each for task in tasks for each in (task / "children").read_text().split()]
        return [process, *(member for child in children for member in _family(child))]
    return []


def _proportional_size(process):
    with suppress(OSError, StopIteration), open(f"/proc/{process}/smaps_rollup") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
    return 0


def _has_started(process):
    """Until it runs its own program, a child shows its parent's memory a second time."""
    with suppress(OSError):
        return b"\0-m\0" in Path(f"/proc/{process}/cmdline").read_bytes()
    return False


def sampled(command, environment=None):
    """What the command prints, and the most that it and its children held together."""
    with tempfile.TemporaryFile() as printed:
        process, peak = subprocess.Popen(command, env=environment, stdout=printed), 0
        while process.poll() is None:
            children = filter(_has_started, _family(process.pid)[1:])
            peak = max(peak, sum(map(_proportional_size, (process.pid, *children))))
            time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        printed.seek(0)
        return printed.read(), peak


def _train(name, budget, cache):
    environment = os.environ | {"SHOHIN_CACHE": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    path, memory = models.FOLDER / f"{name}.onnx", f"{budget}MiB" if budget else ""
    printed, peak = sampled([sys.executable, "-c", _TRAINING, path, memory], environment)
    return json.loads(printed) | {"sampled": peak}


def _step_times(name, budgets, cache):
    from benchmarks import contenders, speed
    from benchmarks.turns import race

    os.environ["SHOHIN_CACHE"] = cache
    x, y = speed.images(8), list(range(8))
    field = {
        budget: (contenders.shohin_training, (name, x, y, 2, budget and f"{budget}MiB"))
        for budget in (None, *budgets)
    }
    return race(field)[0]


def memory(names=tuple(BUDGETS)):
    """Sizes come first: NumPy in this process would share its pages, and so flatter them."""
    subprocess.run([sys.executable, "-m", "benchmarks.models", *names], capture_output=True)
    with tempfile.TemporaryDirectory(dir=models.FOLDER) as folder:
        runs = {}
        for name in names:
            for budget, is_empty in [(None, True), *BUDGETS[name]]:
                if not is_empty:
                    _train(name, budget, f"{folder}/{name}")
                runs[name, budget] = _train(name, budget, f"{folder}/{name}") | {"empty": is_empty}
                if budget is None:  # So that the next start is from an empty cache too.
                    os.rename(f"{folder}/{name}", f"{folder}/{name}-unbudgeted")
        header(
            *("Model", "Cache", "Budget", "Predicted", "Measured", "Step ms", "Over no budget's"),
            *("Losses differ by", "Written a step", "Means"),
        )
        for name in names:
            budgets = [budget for budget, _ in BUDGETS[name]]
            times = _step_times(name, budgets, f"{folder}/{name}")
            for budget in (None, *budgets):
                run, plain = runs[name, budget], runs[name, None]
                pairs = zip(run["losses"], plain["losses"], strict=True)
                means = [
                    f"micro-batch {run['micro_batch']}",
                    "lean" * run["lean_algorithms"],
                    "recomputed" * (run["recomputed_segments"] > 1),
                    *(f"paged {kind}" for kind in run["paged_kinds"][-1:]),
                ]
                row(
                    *(name, "empty" if run["empty"] else "warm", budget or "none"),
                    *(f"{run[key] / 2**20:.1f}" for key in ("peak", "sampled")),
                    *(milliseconds(times[budget]), f"{times[budget] / times[None]:.2f}"),
                    f"{max(abs(a / b - 1) for a, b in pairs):.0e}",
                    *(f"{run['written'] / 2**20:.0f}", ", ".join(filter(None, means))),
                )
