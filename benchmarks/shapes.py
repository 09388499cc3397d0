"""Calls whose shape changes every time, beside the peers'. All draw the same shapes."""

import statistics

import numpy as np

from benchmarks import contenders, models  # noqa: F401 (It turns the peers' telemetry off.)
from benchmarks.processes import _PEAK, _empty_cache, run_script
from benchmarks.speed import SHARED
from benchmarks.tables import header, milliseconds, row
from benchmarks.turns import race

THREADS = 2
WARMING_CALLS = 10


def _sentences(random):
    tokens = random.integers(1000, 30000, (random.integers(1, 4), random.integers(4, 130)))
    ones = np.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": ones * 0}


def _photos(random):
    height, width = random.integers(4, 20, 2) * 32
    return {"input": random.random((1, 3, height, width), np.float32) * 255}


def _pages(random):
    """Lines of marks that pass for text. On plain noise, every output is too small to compare."""
    height, width = random.integers(4, 20, 2) * 32
    marks = np.kron(random.random((height // 2, width // 2)) < 0.4, np.ones((2, 2)))
    page = 1 - 2 * marks * (np.arange(height)[:, None] % 32 < 12)
    return {"x": np.tile(page.astype(np.float32), (1, 3, 1, 1))}


def _phonemes(random):
    """Without noise, so that all runtimes make the same number of samples."""
    ids = random.integers(1, 100, (1, random.integers(10, 60)))
    scales = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([ids.shape[1]]), "scales": scales}


def _piper():
    from huggingface_hub import hf_hub_download

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return hf_hub_download("rhasspy/piper-voices", file)


# Each model's path, how to draw an input, and the calls of one timing: enough to fill a turn.
WORK = {
    "minilm": (lambda: models.onnx_path("minilm"), _sentences, 12),
    "yunet": (lambda: SHARED / "models/yunet/yunet_n_dynamic.onnx", _photos, 64),
    "piper": (_piper, _phonemes, 4),
    "ppocr": (lambda: SHARED / "models/rapidocr/ch_PP-OCRv4_det_infer.onnx", _pages, 12),
}


def _shohin(path):
    import shohin

    model = shohin.load(path, threads=THREADS)
    return lambda inputs: next(iter(model.run(inputs).values()))


def _onnxruntime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(path):
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": THREADS,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda inputs: request.infer(inputs)[0]


RUNTIMES = {"Shohin": _shohin, "ONNX Runtime": _onnxruntime, "OpenVINO": _openvino}


def _calls(runtime, name):
    """A timing goes through a list of shapes, so a peer that keeps plans by shape has met them."""
    path, draw, count = WORK[name]
    run, random = RUNTIMES[runtime](str(path())), np.random.default_rng(0)
    for _ in range(WARMING_CALLS):
        run(draw(random))
    inputs = [draw(random) for _ in range(count)]
    return lambda: [run(each) for each in inputs][-1]


_FIRST_PASS = """
import json, sys, time
import numpy as np
from benchmarks import shapes
path, draw, _ = shapes.WORK[sys.argv[2]]
run, random, times = shapes.RUNTIMES[sys.argv[1]](sys.argv[3]), np.random.default_rng(0), []
for _ in range(100):
    inputs = draw(random)
    start = time.perf_counter()
    run(inputs)
    times.append(time.perf_counter() - start)
"""
_REPORT = "print(json.dumps([float(np.mean(times[shapes.WARMING_CALLS:])), peak]))"


def shapes(names=tuple(WORK)):
    header("Model", *RUNTIMES, "Fastest peer / Shohin", "Error")
    gains = []
    for name in names:
        times, error = race({each: (_calls, (each, name)) for each in RUNTIMES}, tolerance=2e-2)
        ours, *peers = (seconds / WORK[name][2] for seconds in times.values())
        gains.append(min(peers) / ours)
        row(name, *map(milliseconds, (ours, *peers)), f"{gains[-1]:.2f}", f"{error:.0e}")
    print(f"\nGeometric mean: {statistics.geometric_mean(gains):.2f}")


def first_calls(names=("minilm",)):
    header("100 calls, empty cache", "Runtime", "Process s", "After ten, ms a call", "Peak MiB")
    for name in names:
        runs = {}
        for _ in range(3):
            for runtime in RUNTIMES:
                with _empty_cache() as cache:
                    script, path = _FIRST_PASS + _PEAK + _REPORT, WORK[name][0]()
                    seconds, report = run_script(script, cache, runtime, name, path)
                runs.setdefault(runtime, []).append((seconds, *report))
        for runtime, figures in runs.items():
            seconds, call, peak = map(statistics.median, zip(*figures, strict=True))
            row(name, runtime, f"{seconds:.2f}", milliseconds(call), f"{peak:.0f}")
