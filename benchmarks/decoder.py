"""A 4-bit ONNX language model of SmolLM2-135M's sizes."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.tables import header, row
from benchmarks.turns import race
from tests.formats.onnx.decoder import continued, decoder

SIZES = {"layers": 30, "heads": 9, "key_heads": 3, "size": 64, "inner": 1536, "vocabulary": 49152}


def _shohin(path, threads):
    import shohin

    model = shohin.load(path, threads=threads)
    return lambda inputs: list(model.run(inputs).values())


def _onnxruntime(path, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def generating(load, path, threads, prompt, written):
    run = load(path, threads)

    def call():
        caches = [np.zeros((1, SIZES["key_heads"], 0, SIZES["size"]), np.float32)]
        caches *= 2 * SIZES["layers"]
        for ids in (np.arange(prompt)[None], *np.arange(written).reshape(-1, 1, 1)):
            logits, caches = continued(run, ids, caches)
        return logits[0, -1]

    return call


def onnx_decoder():
    header("Work", "Threads", "ONNX Runtime (ms)", "Shohin (ms)", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "decoder.onnx"))
        Path(path).write_bytes(decoder(**SIZES, accuracy_level=4).SerializeToString())
        for name, work in (
            ("Reading 128 tokens", (128, 0)),
            ("8 tokens, then writing 32", (8, 32)),
        ):
            for threads in (1, 2):
                loaders = {"ours": _shohin, "theirs": _onnxruntime}
                calls = {key: (generating, (f, path, threads, *work)) for key, f in loaders.items()}
                # Each rounds its activations to 8 bits, which a random network amplifies.
                ours, theirs = race(calls, tolerance=0.1)[0].values()
                row(
                    name,
                    threads,
                    f"{theirs * 1e3:.0f}",
                    f"{ours * 1e3:.0f}",
                    f"{theirs / ours:.2f}",
                )
