"""Makes the benchmark models under build/models: `python -m benchmarks.models [NAME...]`."""

import subprocess
import sys
import warnings
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "models"
IMAGE = (1, 3, 224, 224)
NAMES = ("resnet18", "resnet50", "mobilenetv2", "excite", "minilm")
MOBILENET_V2 = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]
ODD_STAGES = [(1, 18, 1, 2), (4, 27, 2, 2), (3, 43, 3, 2), (3, 85, 3, 1), (6, 101, 3, 2)]


def network(name):
    import torch

    from benchmarks import networks

    torch.manual_seed(0)
    if name == "mobilenetv2":
        return networks.calibrated(networks.mobile_network(MOBILENET_V2))
    if name == "excite":  # Squeeze-and-excite, hard swish, 5 x 5 depthwise and odd channel counts.
        return networks.calibrated(networks.mobile_network(ODD_STAGES, size=5, excite=True))
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    depths, bottleneck = {"resnet18": ((2, 2, 2, 2), False), "resnet50": ((3, 4, 6, 3), True)}[name]
    resnet = networks.ResNet(depths, bottleneck)
    resnet.load_state_dict(load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors")))
    return resnet.eval()


def onnx_path(name, free_batch=False):
    """The model's ONNX file, made on first use."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = FOLDER / f"{name}{'-any-batch' * free_batch}.onnx"
    if not path.exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        names = {"input_names": ["input"], "output_names": ["output"]}
        names["dynamic_axes"] = (
            {"input": {0: "batch"}, "output": {0: "batch"}} if free_batch else None
        )
        with warnings.catch_warnings(action="ignore"):
            example = (torch.zeros(IMAGE),)
            torch.onnx.export(network(name), example, path, opset_version=17, dynamo=False, **names)
    return path


def ncnn_paths(name):
    """The model's .param and .bin files, converted by pnnx with float16 off."""
    paths = [FOLDER / f"{name}.ncnn.{suffix}" for suffix in ("param", "bin")]
    if not paths[1].exists():
        import torch

        torch.jit.trace(network(name), torch.zeros(IMAGE)).save(FOLDER / f"{name}.pt")
        pnnx = Path(sys.executable).with_name("pnnx")
        command = [pnnx, f"{name}.pt", f"inputshape={list(IMAGE)}".replace(" ", ""), "fp16=0"]
        subprocess.run(command, cwd=FOLDER, check=True, capture_output=True)
    return paths


if __name__ == "__main__":
    for each in sys.argv[1:] or NAMES:
        print(onnx_path(each))
