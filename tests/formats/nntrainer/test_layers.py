"""Every layer against PyTorch. The weights go through a .bin, which tests their order too."""

import numpy as np
import pytest

import shohin
from tests.formats.nntrainer.support import normal, only, read, saved
from tests.support import assert_close, shared_path, source_meaning

torch = pytest.importorskip("torch", reason="PyTorch is in the extra shohin[torch]")
F = torch.nn.functional


def recurrent(kind, order=None, last=False, **options):
    """PyTorch's layer, from weights as NNTrainer stores them."""

    def forward(x, *weights):
        units = weights[1].shape[0]
        layer = kind(x.shape[3], units, batch_first=True, **options)
        names = [name for name, _ in layer.named_parameters()]
        weights = [*weights, *[torch.zeros_like(weights[-1])] * (len(names) - len(weights))]
        if order:
            weights = [torch.cat([w.split(units, -1)[n] for n in order], -1) for w in weights]
        given = {name: weight.t() for name, weight in zip(names, weights, strict=True)}
        y = torch.func.functional_call(layer, given, x[:, 0])[0][:, None]
        return y[:, :, -1:] if last else y

    return forward


def gru_resetting_first(x, inward, recurring, bias):
    h = torch.zeros(len(x), 4)
    for item in x[:, 0].unbind(1):
        z, r = torch.sigmoid((item @ inward + bias + h @ recurring)[:, :8]).split(4, 1)
        g = torch.tanh((item @ inward + bias + (r * h) @ recurring)[:, 8:])
        h = (1 - z) * g + z * h
    return h[:, None, None]


def standardized(x, weight):
    centred = x - x.mean((1, 2, 3), keepdim=True)
    return centred / (centred.flatten(1).norm(dim=1).view(-1, 1, 1, 1) / 24) @ weight


def gates(count):
    return [(3, 4 * count), (4, 4 * count), (4 * count,), (4 * count,)]


CASES = {
    "fully_connected | unit=5": ("2:3:4", [(4, 5), (5,)], lambda x, w, b: x @ w + b),
    "fully_connected | unit=5 | distribute=true | activation=softmax | flatten=true": (
        "3:4",
        [(4, 5), (5,)],
        lambda x, w, b: (x @ w + b).softmax(-1).reshape(-1, 1, 1, 15),
    ),
    "conv2d | filters=5 | kernel_size=3,2 | stride=2,1 | dilation=1,2 | padding=1,0,2,3": (
        "3:9:7",
        [(5, 3, 3, 2), (5,)],
        lambda x, w, b: F.conv2d(F.pad(x, (2, 3, 1, 0)), w, b, (2, 1), 0, (1, 2)),
    ),
    "conv2d | filters=2 | kernel_size=3,3 | padding=2,1 | disable_bias=true": (
        "3:4:5",
        [(2, 3, 3, 3)],
        lambda x, w: F.conv2d(x, w, padding=(2, 1)),
    ),
    "conv1d | filters=4 | kernel_size=3 | dilation=2 | padding=causal": (
        "2:1:9",
        [(4, 2, 1, 3), (4,)],
        lambda x, w, b: F.conv1d(F.pad(x[:, :, 0], (4, 0)), w[:, :, 0], b, dilation=2)[:, :, None],
    ),
    "conv1d | filters=4 | kernel_size=2 | stride=2 | padding=1,2": (
        "2:1:9",
        [(4, 2, 1, 2), (4,)],
        lambda x, w, b: F.conv1d(F.pad(x[:, :, 0], (1, 2)), w[:, :, 0], b, 2)[:, :, None],
    ),
    "layer_normalization | axis=1,3": (
        "2:3:4",
        [(2, 4), (2, 4)],
        lambda x, g, b: F.layer_norm(x.transpose(1, 2), (2, 4), g, b, 1e-3).transpose(1, 2),
    ),
    "rnn | unit=4 | return_sequences=true | hidden_state_activation=relu": (
        "5:3",
        gates(1),
        recurrent(torch.nn.RNN, nonlinearity="relu"),
    ),
    "gru | unit=4 | return_sequences=true": ("5:3", gates(3), recurrent(torch.nn.GRU, (1, 0, 2))),
    "gru | unit=4 | reset_after=false | integrate_bias=true": (
        "5:3",
        gates(3)[:3],
        gru_resetting_first,
    ),
    "lstm | unit=4 | integrate_bias=true": (
        "5:3",
        gates(4)[:3],
        recurrent(torch.nn.LSTM, last=True),
    ),
    "lstm | unit=4 | bidirectional=true | return_sequences=true": (
        "5:3",
        gates(4) * 2,
        recurrent(torch.nn.LSTM, bidirectional=True),
    ),
    "lstm | unit=4 | bidirectional=true": (
        "5:3",
        gates(4) * 2,
        recurrent(torch.nn.LSTM, last=True, bidirectional=True),
    ),
}


def check(folder, x, shapes, forward, /, **sections):
    """The output, and the gradients of the mean squared error."""
    weights = [normal(*shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    path = saved(folder, weights, Model="loss = mse | batch_size = 3", **sections)
    tensors = [torch.tensor(each, requires_grad=True) for each in weights]
    expected = forward(torch.tensor(x), *tensors)
    assert_close(only(shohin.load(path).run(x)), expected.detach().numpy())
    y = normal(*expected.shape, seed=9)
    F.mse_loss(expected, torch.tensor(y)).backward()
    gradients = shohin.Trainer(path).gradients(x, y)
    wanted = [tensor.grad.numpy() for tensor in tensors if tensor.grad is not None]
    for found, gradient in zip(gradients.values(), wanted, strict=True):
        assert_close(found, gradient)


@pytest.mark.parametrize("keys", CASES)
def test_layers_with_weights(tmp_path, keys):
    shape, shapes, forward = CASES[keys]
    x = normal(3, *(1, *map(int, shape.split(":")))[-3:])
    check(tmp_path, x, shapes, forward, layer=f"type = {keys} | input_shape = {shape}")


def test_lora_trains_only_its_factors(tmp_path):
    check(
        tmp_path,
        normal(3, 1, 1, 6),
        [(6, 5), (5,), (6, 2), (2, 5)],
        lambda x, w, b, down, up: x @ w.detach() + b.detach() + x @ down @ up * 4,
        dense="type=fully_connected | input_shape=6 | unit=5 | lora_rank=2 | lora_alpha=8",
    )


def test_standardization(tmp_path):
    check(
        tmp_path,
        normal(3, 2, 3, 4),
        [(4, 2)],
        standardized,
        x="type=input | input_shape=2:3:4 | standardization=true",
        dense="type=fully_connected | unit=2 | disable_bias=true",
    )


def test_at_a_fork_the_later_branch_is_first_in_the_weights_file(tmp_path):
    check(
        tmp_path,
        np.float32([[0, 4], [3, 1], [3, 2]]).reshape(3, 1, 1, 2),
        [(5, 3), (4, 3)],
        lambda x, items, users: torch.stack(
            [users[x[:, 0, 0, 0].long()], items[x[:, 0, 0, 1].long()]], 1
        )[:, :, None],
        x="type=input | input_shape=2",
        parts="type=split | axis=3",
        users="type=embedding | input_layers=parts(0) | in_dim=4 | out_dim=3",
        items="type=embedding | input_layers=parts(1) | in_dim=5 | out_dim=3",
        joined="type=concat | input_layers=users, items",
    )


def test_shared_weights_are_stored_once_and_get_both_gradients(tmp_path):
    check(
        tmp_path,
        normal(3, 1, 1, 4),
        [(4, 4), (4,)],
        lambda x, w, b: (x @ w + b).tanh() @ w + b + (x @ w + b).tanh(),
        first="type=fully_connected | input_shape=4 | unit=4 | activation=tanh",
        fork="type=multiout",
        second="type=fully_connected | input_layers=fork(1) | unit=4 | shared_from=first",
        total="type=addition | input_layers=fork(0), second",
    )


PLAIN = {
    "pooling2d | pooling=max | pool_size=2,3": lambda x: F.max_pool2d(x, (2, 3), 1),
    "pooling2d | pooling=max | pool_size=2,2 | stride=2,2 | padding=same": lambda x: F.max_pool2d(
        x, 2, 2, ceil_mode=True
    ),
    "pooling2d | pooling=average | pool_size=3,3 | stride=2,2 | padding=1": lambda x: F.avg_pool2d(
        x, 3, 2, 1, count_include_pad=False
    ),
    "pooling2d | pooling=global_max": lambda x: x.amax((2, 3), True),
    "pooling2d | pooling=global_average": lambda x: x.mean((2, 3), True),
    "input | normalization=true": lambda x: (x - x.min()) / (x.max() - x.min()),
    "reshape | target_shape=7:-1:2": lambda x: x.reshape(3, 7, 10, 2),
    "flatten": lambda x: x.reshape(3, 1, 1, -1),
    "dropout | dropout_rate=0.5": lambda x: x,
    "cross_softmax": lambda x: x.softmax(-1),
    "cross_sigmoid": torch.sigmoid,
    "activation | activation=swish": F.silu,
    "activation | activation=tanh_gelu": lambda x: F.gelu(x, approximate="tanh"),
    "activation | activation=sigmoid_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    **{
        f"activation | activation={name}": getattr(F, name)
        for name in ("relu", "gelu", "softplus", "leaky_relu", "elu", "selu", "mish", "tanh")
    },
}


@pytest.mark.parametrize("keys", PLAIN)
def test_layers_without_weights(tmp_path, keys):
    x = normal(3, 4, 5, 7) * 3
    source = read(saved(tmp_path, layer=f"type = {keys} | input_shape = 4:5:7"))
    assert_close(source_meaning(source, x)[0], PLAIN[keys](torch.tensor(x)).numpy(), 1e-6)


def test_several_inputs_and_outputs(tmp_path):
    path = saved(
        tmp_path,
        Left="type=input | input_shape=2:3:4",
        right="type=input | input_shape=2:3:2",
        joined="type=concat | input_layers=left,right",
        halves="type=split | axis=3 | split_number=2",
    )
    left, right = normal(5, 2, 3, 4), normal(5, 2, 3, 2)
    outputs = shohin.load(path).run({"Left": left, "right": right})
    assert list(outputs) == ["halves(0)", "halves(1)"]
    np.testing.assert_array_equal(outputs["halves(1)"], np.concatenate([left[..., 3:], right], 3))


@pytest.mark.parametrize("number", [-1, 4, 1e20])
def test_an_embedding_refuses_a_number_it_lacks(tmp_path, number):
    model = shohin.load(saved(tmp_path, e="type=embedding | input_shape=1 | in_dim=4 | out_dim=3"))
    with pytest.raises(shohin.InputError, match="out of range"):
        model.run(np.full((1, 1, 1, 1), number, np.float32))


@pytest.mark.parametrize("name", ["pretrainedResnet.tflite", "ad01_fp32.tflite"])
def test_a_tflite_backbone_runs_on_each_sample_and_travels_with_an_export(tmp_path, name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    backbone = shared_path("models", "mlperf-tiny", name)
    (tmp_path / name).write_bytes(backbone.read_bytes())
    peer = litert.Interpreter(str(backbone))
    peer.allocate_tensors()
    (inward,), (outward,) = peer.get_input_details(), peer.get_output_details()
    shape = (1, 1, *inward["shape"][1:])[-3:]
    x, features = np.abs(normal(3, *shape)) * 100, []
    for sample in x:
        peer.set_tensor(inward["index"], sample.reshape(inward["shape"]))
        peer.invoke()
        features.append(peer.get_tensor(outward["index"]).reshape(1, 1, -1))
    weight = normal(outward["shape"][-1], 2)
    path = saved(
        tmp_path,
        [weight],
        Model="loss = mse | batch_size = 3",
        base=f"backbone = {name} | input_shape = {':'.join(map(str, shape))}",
        head="type=fully_connected | unit=2 | disable_bias=true",
    )
    assert_close(only(shohin.load(path).run(x)), np.stack(features) @ weight, 1e-3)
    trainer = shohin.Trainer(path)
    trainer.step(x, normal(3, 2))
    (tuned,) = trainer.weights().values()
    assert not np.array_equal(tuned, weight)
    trainer.export(tmp_path / "elsewhere" / "tuned.ini")
    exported = shohin.load(tmp_path / "elsewhere" / "tuned.ini")
    assert_close(only(exported.run(x)), np.stack(features) @ tuned, 1e-3)
