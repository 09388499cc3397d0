"""Training against PyTorch, on small networks of awkward sizes."""

import copy
import warnings

import numpy as np
import pytest

import shohin
from tests.support import assert_close

torch = pytest.importorskip("torch", reason="PyTorch is in the extra shohin[torch]")
onnxruntime = pytest.importorskip("onnxruntime")
nn = torch.nn
SAMPLE = (3, 21, 23)


class Skip(nn.Module):
    def __init__(self, body, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class FixedFlatten(nn.Module):
    """Exports as a reshape to a constant shape, which ties the file to its batch size."""

    def forward(self, x):
        return x.view(int(x.shape[0]), -1)


def unit(inputs, outputs, size, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


def residual():
    return [
        *unit(3, 12, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Skip([*unit(12, 12, 3), nn.ReLU(), *unit(12, 12, 3)]),
        nn.ReLU(),
        Skip(
            [*unit(12, 20, 3, 2), nn.ReLU(), *unit(20, 20, 3)], nn.Sequential(*unit(12, 20, 1, 2))
        ),
        nn.ReLU(),
        *[nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, 5)],
    ]


def inverted():
    def block(stride):
        expand, spread = unit(12, 36, 1), unit(36, 36, 3, stride, 36)
        return [*expand, nn.ReLU6(), *spread, nn.Hardswish(), *unit(36, 12, 1)]

    stem = [*unit(3, 12, 3, 2), nn.ReLU6()]
    return [*stem, Skip(block(1)), *block(2), nn.AvgPool2d(2), FixedFlatten(), nn.Linear(108, 5)]


def exported(layers, path, free_batch=False):
    """The network, with its BatchNormalization nodes and PyTorch's names kept in the file."""
    torch.manual_seed(0)
    network = nn.Sequential(*layers()).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1:
            tensor += torch.rand_like(tensor) * (0.5 if "var" in name else 0.2)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.zeros(1, *SAMPLE),),
            path,
            opset_version=17,
            dynamo=False,
            do_constant_folding=False,
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}} if free_batch else None,
        )
    return network


def batch(seed, size=6):
    random = np.random.default_rng(seed)
    return random.normal(size=(size, *SAMPLE)).astype(np.float32), random.integers(0, 5, size)


def torch_loss(network, x, y, loss="cross_entropy"):
    functions = nn.functional
    function = {"cross_entropy": functions.cross_entropy, "mse": functions.mse_loss}.get(
        loss, functions.binary_cross_entropy_with_logits
    )
    network.zero_grad()
    value = function(network(torch.from_numpy(x)), torch.from_numpy(y))
    value.backward()
    return value.item()


@pytest.mark.parametrize(
    ("layers", "loss", "free_batch", "threads"),
    [
        (residual, "cross_entropy", False, 2),
        (residual, "mse", True, 1),
        (inverted, "cross_entropy", False, 1),
        (inverted, "bce", False, 2),
    ],
)
def test_gradients(tmp_path, layers, loss, free_batch, threads):
    network = exported(layers, tmp_path / "net.onnx", free_batch)
    trainer = shohin.Trainer(tmp_path / "net.onnx", loss=loss, batch_size=6, threads=threads)
    for size in (6, 4):
        x, y = batch(size, size)
        y = y if loss == "cross_entropy" else np.eye(5, dtype=np.float32)[y]
        torch_loss(network, x, y, loss)
        found = trainer.gradients(x, y)
        assert set(found) == {name for name, _ in network.named_parameters()}
        for name, parameter in network.named_parameters():
            assert_close(found[name], parameter.grad.numpy())


@pytest.mark.parametrize(
    ("layers", "name", "settings", "options"),
    [
        (residual, "SGD", {"lr": 0.05, "momentum": 0.9}, {}),
        (residual, "AdamW", {"lr": 1e-3, "weight_decay": 0.1}, {}),
        (inverted, "Adam", {"lr": 1e-3, "betas": (0.8, 0.99), "eps": 1e-6}, {}),
        (inverted, "SGD", {"lr": 0.05, "weight_decay": 0.01}, {"clip_norm": 0.3}),
        (residual, "SGD", {"lr": 0.02}, {"batch_norm": "train"}),
    ],
)
def test_steps_and_export(tmp_path, layers, name, settings, options):
    network = exported(layers, tmp_path / "net.onnx").train("batch_norm" in options)
    optimizer = getattr(torch.optim, name)(network.parameters(), **settings)
    ours = getattr(shohin, name)(**settings)
    trainer = shohin.Trainer(tmp_path / "net.onnx", optimizer=ours, batch_size=6, **options)
    start = copy.deepcopy(network.state_dict())
    for step, size in enumerate((6, 6, 3, 6)):
        x, y = batch(step, size)
        assert trainer.step(x, y) == pytest.approx(torch_loss(network, x, y), rel=1e-4)
        nn.utils.clip_grad_norm_(network.parameters(), options.get("clip_norm", np.inf))
        optimizer.step()
    for key, found in trainer.weights().items():
        # The change is compared, because it is small beside the weight.
        change = (network.state_dict()[key] - start[key]).numpy()
        assert_close(found - start[key].numpy(), change, 2e-3)
    trainer.export(tmp_path / "tuned.onnx")
    x = batch(9, 1)[0]
    (found,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x})
    assert_close(found, network.eval()(torch.from_numpy(x)).detach().numpy())
