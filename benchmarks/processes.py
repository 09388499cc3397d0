"""What only a whole process shows: start-up time and peak memory."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import models
from benchmarks.speed import header, milliseconds, row

_PEAK = """
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 1024
"""
_FIRST_RESULT = {
    "Shohin": "import shohin; shohin.load(path, threads=2).run(x)",
    "ONNX Runtime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
onnxruntime.InferenceSession(path, options).run(None, {"input": x})
""",
}
_TRAINING = """
import json, statistics, sys, tempfile, time
import numpy as np
import shohin
path, budget = sys.argv[1], sys.argv[2] or None
random = np.random.default_rng(0)
x, y = random.standard_normal((8, 3, 224, 224), np.float32), np.arange(8)
trainer, times = shohin.Trainer(path, memory=budget, threads=2), []
try:
    for _ in range(8):
        start = time.perf_counter()
        trainer.step(x, y)
        times.append(time.perf_counter() - start)
except shohin.MemoryBudgetError as error:
    sys.exit(print(json.dumps({"minimum": error.minimum})))
trainer.evaluate((x, y))
with tempfile.TemporaryDirectory() as folder:
    trainer.export(folder + "/tuned.onnx")
"""
_REPORT = """
print(json.dumps(trainer.plan.as_dict() | {"seen": peak, "step": statistics.median(times[1:])}))
"""


def run_script(script, cache, *arguments):
    environment = os.environ | {"SHOHIN_CACHE": cache, "ORT_DISABLE_TELEMETRY": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-c", script, *map(str, arguments)]
    start = time.perf_counter()
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - start, json.loads(printed)


def _empty_cache():
    return tempfile.TemporaryDirectory(dir=models.FOLDER)


def startup(names=("resnet50",)):
    header("Model", "Process", "Seconds", "Over ONNX Runtime's", "Peak MiB")
    for name in names:
        setup = f"import numpy as np; x = np.zeros({models.IMAGE}, np.float32)\n"
        setup += f"path = {str(models.onnx_path(name))!r}\n"
        runs = {}
        for _ in range(5):
            with _empty_cache() as cache:
                for label in ("ONNX Runtime", "Shohin, first ever", "Shohin, cached"):
                    script = setup + _FIRST_RESULT[label.split(",")[0]] + _PEAK + "print(peak)"
                    runs.setdefault(label, []).append(run_script(script, cache))
        medians = {k: list(map(statistics.median, zip(*v, strict=True))) for k, v in runs.items()}
        for label, (seconds, peak) in medians.items():
            ratio = seconds / medians["ONNX Runtime"][0]
            row(name, label, f"{seconds:.2f}", f"{ratio:.2f}", f"{peak:.0f}")


def memory(names=("mobilenetv2", "resnet18")):
    """Every run starts with an empty cache, and trains, evaluates and exports."""
    budgets = {"mobilenetv2": (160, 128, 112), "resnet18": (320, 272, 224)}
    header(
        *("Model", "Budget", "Predicted", "Measured", "Step ms", "Compiler"),
        *("Arena", "Lower bound", "First fit", "Bump", "Means"),
    )
    for name in names:
        script, path = _TRAINING + _PEAK + _REPORT, models.onnx_path(name)
        with _empty_cache() as cache:
            smallest = run_script(script, cache, path, "1MiB")[1]["minimum"] >> 20
        for budget in (None, *budgets[name], smallest):
            with _empty_cache() as cache:
                _, plan = run_script(script, cache, path, f"{budget}MiB" if budget else "")
            sizes = [plan["compile_peak"], plan["arena"], *plan["placements"].values()]
            means = [
                f"micro-batch {plan['micro_batch']}",
                "lean" * plan["lean_algorithms"],
                "paged" * bool(plan["paged"]),
                "recomputed" * (plan["recomputed_segments"] > 1),
            ]
            row(
                *(name, budget or "none", f"{plan['peak'] / 2**20:.0f}", f"{plan['seen']:.0f}"),
                milliseconds(plan["step"]),
                *(f"{size / 2**20:.0f}" for size in sizes),
                ", ".join(filter(None, means)),
            )
