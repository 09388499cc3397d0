"""Each format's own runtime, behind one call that takes and gives real numbers."""

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

from tests.formats.openvino.support import SETTINGS, core, oracle


def saved_as_ir(path, half=False):
    from openvino import _offline_transformations as passes

    model = core().read_model(path)
    # As its converter and its quantiser leave a model.
    passes.apply_moc_transformations(model, cf=False)
    passes.compress_quantize_weights_transformation(model)
    oracle().save_model(model, path.with_suffix(".xml"), compress_to_fp16=half)
    return path.with_suffix(".xml")


def _in_litert(path, x):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), made = interpreter.get_input_details(), interpreter.get_output_details()[0]
    scale, zero = given["quantization"]
    if scale:
        limits = np.iinfo(given["dtype"])
        x = np.clip(np.rint(x / scale) + zero, limits.min, limits.max)
    rows = []
    for sample in x.astype(given["dtype"]):
        interpreter.set_tensor(given["index"], sample[None])
        interpreter.invoke()
        rows.append(interpreter.get_tensor(made["index"]).astype(np.float32))
    scale, zero = made["quantization"]
    return (np.concatenate(rows) - zero) * (scale or 1)


def run_elsewhere(path, x):
    """The first output."""
    if path.suffix == ".tflite":
        return _in_litert(path, x)
    if path.suffix == ".xml":
        return core().compile_model(path, "CPU", SETTINGS)(x)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without VNNI, its fastest integer products saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options)
    return session.run(None, x if isinstance(x, dict) else {session.get_inputs()[0].name: x})[0]
