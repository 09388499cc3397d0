"""What only a whole process shows: the time and the memory that starting takes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import models
from benchmarks.tables import header, row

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
