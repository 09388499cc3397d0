"""A seeded 4-bit language model, laid out as ONNX Runtime's model builder exports one."""

import numpy as np
import onnx
from onnx import numpy_helper

_LAYER = """
    query{n} = {q}  key{n} = {k}  value{n} = {v}
    mixed{n}, keys{n}, values{n} = com.microsoft.GroupQueryAttention
        <num_heads = {heads}, kv_num_heads = {key_heads}, do_rotary = 1>
        (query{n}, key{n}, value{n}, past_keys{n}, past_values{n}, last, total, cosines, sines)
    attended{n} = {o}
    y{n}, "", "", middle{n} = com.microsoft.SkipSimplifiedLayerNormalization
        <epsilon = 1e-5> (sum{n}, attended{n}, inner_norm{n})
    gate{n} = {gate}  up{n} = {up}
    open{n} = Sigmoid(gate{n})  swish{n} = Mul(gate{n}, open{n})  wide{n} = Mul(swish{n}, up{n})
    narrow{n} = {down}
    x{m}, "", "", sum{m} = com.microsoft.SkipSimplifiedLayerNormalization
        <epsilon = 1e-5> (middle{n}, narrow{n}, norm{m})
"""
_MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
decoder (int64[batch, tokens] ids, int64[batch, length] mask{pasts})
    => (float[batch, tokens, {vocabulary}] logits{presents}) {{
    one = Constant <value_ints = [1]> ()  second = Constant <value_int = 1> ()
    count = ReduceSum <keepdims = 0> (mask, one)  less = Sub(count, one)
    last = Cast <to = 6> (less)
    shape = Shape(mask)  longest = Gather(shape, second)  total = Cast <to = 6> (longest)
    sum0 = com.microsoft.GatherBlockQuantized <block_size = 32> (table, ids, table_scales)
    x0 = SimplifiedLayerNormalization <axis = -1, epsilon = 1e-5> (sum0, norm0)
    {layers}
    logits = {output}
}}"""


def decoder(layers=2, heads=4, key_heads=2, size=16, inner=96, vocabulary=50, accuracy_level=0):
    random, width, tensors = np.random.default_rng(0), heads * size, {}

    def weights(name, rows, depth):
        tensors[name] = random.integers(0, 256, (rows, depth // 32, 16), np.uint8)
        scales = random.uniform(-0.3, 0.3, (rows, depth // 32)) / depth**0.5
        tensors[f"{name}_scales"] = scales.astype(np.float32)

    def dense(name, x, depth, rows):
        weights(name, rows, depth)
        sizes = f"K = {depth}, N = {rows}, block_size = 32, accuracy_level = {accuracy_level}"
        return f"com.microsoft.MatMulNBits <{sizes}> ({x}, {name}, {name}_scales)"

    def layer(n):
        shapes = {
            "q": (f"x{n}", width, width),
            "k": (f"x{n}", width, key_heads * size),
            "v": (f"x{n}", width, key_heads * size),
            "o": (f"mixed{n}", width, width),
            "gate": (f"y{n}", width, inner),
            "up": (f"y{n}", width, inner),
            "down": (f"wide{n}", inner, width),
        }
        products = {key: dense(f"{key}_weight{n}", *each) for key, each in shapes.items()}
        tensors[f"inner_norm{n}"] = np.ones(width, np.float32)
        return _LAYER.format(n=n, m=n + 1, heads=heads, key_heads=key_heads, **products)

    def caches(prefix, length):
        names = (f"{prefix}{part}{n}" for n in range(layers) for part in ("keys", "values"))
        return "".join(f", float[batch, {key_heads}, {length}, {size}] {name}" for name in names)

    weights("table", vocabulary, width)
    tensors["table"] = tensors["table"].reshape(vocabulary, -1)
    angles = np.arange(2048)[:, None] * 10_000.0 ** (-np.arange(0, size, 2) / size)
    tensors["cosines"], tensors["sines"] = np.float32([np.cos(angles), np.sin(angles)])
    tensors |= {f"norm{n}": np.ones(width, np.float32) for n in range(layers + 1)}
    text = _MODEL.format(
        pasts=caches("past_", "past"),
        presents=caches("", "length"),
        vocabulary=vocabulary,
        layers="".join(map(layer, range(layers))),
        output=dense("output_weight", f"x{layers}", width, vocabulary),
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in tensors.items())
    return model


def continued(run, ids, caches):
    """The logits of more tokens, and the new caches. `run` takes and gives lists of arrays."""
    mask = np.ones((len(ids), caches[0].shape[2] + ids.shape[1]), np.int64)
    logits, *caches = run([ids, mask, *caches])
    return logits, caches
