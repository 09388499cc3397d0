"""Small models in ONNX's own syntax, each beside the same sums in PyTorch."""

import numpy as np
import onnx
import torch


def normal(*shape, seed=None, scale=0.5):
    random = np.random.default_rng([*shape, 7] if seed is None else seed)
    return (random.standard_normal(shape) * scale).astype(np.float32)


def classes(count, *shape):
    return np.random.default_rng([count, *shape]).integers(0, count, shape)


def model_of(text, opset=18, **tensors):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> net {text}')
    for name, contents in tensors.items():
        array = np.asarray(contents, np.float32 if isinstance(contents, float) else None)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def stored_in(path):
    return {
        each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer
    }


def tensor(arrays):
    if isinstance(arrays, dict):
        return {name: tensor(each) for name, each in arrays.items()}
    return list(map(tensor, arrays)) if isinstance(arrays, list) else torch.tensor(arrays)


def check(trainer, x, y, weights, reference, tolerance=1e-4):
    """The loss and every gradient against those of `reference(x, y, **weights)`."""
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    loss = reference(tensor(x), None if y is None else tensor(y), **leaves)
    expected = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    found = trainer.gradients(x, y)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        largest = float(gradient.abs().max())
        np.testing.assert_allclose(found[name], gradient, 0, tolerance * largest, err_msg=name)
    np.testing.assert_allclose(trainer.step(x, y), loss.item(), tolerance)
