"""Small ONNX models for the tests of the runtime and the trainer's engine."""

import numpy as np
import onnx
from onnx import numpy_helper, parser


def model_bytes(text, seed=0, **shapes):
    """A model from ONNX's text form, with seeded weights of these shapes."""
    model = parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weights = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if shape[1:] else 10)
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    onnx.checker.check_model(model)
    return model.SerializeToString()


def dense(seed=0):
    text = """dense (float[batch, 200] x) => (float[batch, 90] y) {
        product = Gemm<transB = 1>(x, w, b)
        y = Relu(product)
    }"""
    return model_bytes(text, seed, w=(90, 200), b=(90,))


def classifier(batch=1, side=20, width=16, depth=4, dropout=False):
    """Convolutions w0, w1, ... with residuals, then a dense layer of 6 classes and a softmax."""
    lines, shapes = ["h0 = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)"], {"w0": (width, 3, 3, 3)}
    for n in range(1, depth):
        lines += [
            f"r{n} = Relu(h{n - 1})",
            f"c{n} = Conv<pads = [1, 1, 1, 1]>(r{n}, w{n}, b{n})",
            f"h{n} = Add(c{n}, r{n})",
        ]
        shapes[f"w{n}"] = (width, width, 3, 3)
    shapes |= {f"b{n}": (width,) for n in range(depth)} | {"dense": (6, width), "shift": (6,)}
    lines += [
        f"pooled = GlobalAveragePool(h{depth - 1})",
        "flat = Flatten(pooled)",
        f"ratio = Constant<value = float {{{0.5 * dropout}}}>()",
        "kept = Dropout(flat, ratio)",
        "logits = Gemm<transB = 1>(kept, dense, shift)",
        "y = Softmax(logits)",
    ]
    head = f"net (float[{batch}, 3, {side}, {side}] x) => (float[{batch}, 6] y)"
    return model_bytes(head + "{" + "\n".join(lines) + "}", **shapes)


def images(count, side=20, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((count, 3, side, side), np.float32), random.integers(0, 6, count)
