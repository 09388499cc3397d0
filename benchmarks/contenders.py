"""Each runtime at its best, through its public interface."""

import os
import sys

import numpy as np

from benchmarks import models

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would otherwise report home.


def shohin_inference(path, inputs, threads, precision="float32"):
    import shohin

    model = shohin.load(path, threads, precision)
    first = model.outputs[0].name
    return lambda: model.run(inputs)[first]


def onnxruntime_inference(path, inputs, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)[0]


def openvino_inference(path, inputs, threads, precision="f32"):
    """Without a precision, OpenVINO chooses: bfloat16, where the processor has it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision} if precision else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs)[0]


def ncnn_inference(name, inputs, threads):
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = net.opt.use_bf16_storage = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    graph, weights = map(str, models.ncnn_paths(name))
    net.load_param(graph)
    net.load_model(weights)
    (image,) = inputs["input"]

    def call():
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return call


def _torch_network(name, threads, channels_last, images):
    import torch

    from benchmarks.networks import folded

    torch.set_num_threads(threads)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = folded(models.network(name)).to(memory_format=layout)
    return network, torch.from_numpy(images).contiguous(memory_format=layout)


def torch_inference(name, inputs, threads, channels_last):
    import torch

    network, x = _torch_network(name, threads, channels_last, inputs["input"])
    return torch.inference_mode()(lambda: network(x).numpy())


def litert_inference(path, inputs, threads):
    """LiteRT applies XNNPACK by default."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    feeds = [(each["index"], inputs[each["name"]]) for each in interpreter.get_input_details()]
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def call():
        for index, array in feeds:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs][0]  # noqa: RUF015

    return call


def shohin_training(name, x, y, threads, memory=None, precision="float32"):
    import shohin

    optimizer = shohin.AdamW(1e-5)
    path = models.onnx_path(name)
    options = {"threads": threads, "memory": memory, "precision": precision}
    trainer = shohin.Trainer(path, optimizer=optimizer, **options)
    return lambda: trainer.step(x, y)


def torch_training(name, x, y, threads, channels_last):
    import torch

    network, images = _torch_network(name, threads, channels_last, x)
    labels, loss = torch.from_numpy(y), torch.nn.functional.cross_entropy
    return _torch_step(network.parameters(), lambda: loss(network(images), labels))


def _torch_step(parameters, compute_loss):
    import torch

    optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)

    def call():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()
        return loss.item()

    return call


def shohin_lora(inputs, y, threads):
    import shohin

    options = {"loss": "mse", "train": "lora:8", "optimizer": shohin.AdamW(1e-5)}
    trainer = shohin.Trainer(models.onnx_path("minilm"), threads=threads, **options)
    return lambda: trainer.step(inputs, y)


def torch_lora(inputs, y, threads):
    import torch

    from benchmarks.encoder import adapted_encoder

    torch.set_num_threads(threads)
    encode, adapters = adapted_encoder(8)
    tokens, target = torch.from_numpy(inputs["input_ids"]), torch.from_numpy(y)
    return _torch_step(adapters, lambda: torch.nn.functional.mse_loss(encode(tokens), target))
