"""Seeded random functions of an image [batch, height, width, channels] whose first axes are free.

No choice looks at a free extent, so a seed gives the same function of integers and of symbols.
"""

import numpy as np

from shohin import ops
from shohin.ir.gradient import pull_back
from shohin.ir.window import Slide, Window
from shohin.ops import rearrange, recurrent, resize

CHANNELS = [1, 2, 3, 8, 16, 19, 40]


class Steps:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def weights(self, *shape):
        scale = np.prod(shape[:-1]) ** -0.5
        return ops.constant(self.random.normal(size=shape) * scale, np.float32)

    def window(self, x):
        size = [self.choose(1, 2, 3, 3, 3, 5) for _ in range(2)]
        strides = [self.choose(1, 1, 2, 3) for _ in range(2)]
        dilations = [self.choose(1, 1, 1, 2) for _ in range(2)]
        pads = [(each // 2 * 2, each // 2 * 2) for each in size]
        padding = self.choose("same_upper", "same_lower", pads, [(1, 1)] * 2)
        return ops.window(x.shape[1:3], size, strides, dilations, padding)

    def finish(self, y):
        return self.choose(ops.relu, ops.tanh, lambda y: y + self.weights(y.shape[-1]))(y)

    def step_conv(self, x):
        window = self.window(x)
        filters = self.weights(*window.size, x.shape[-1], self.choose(*CHANNELS))
        return self.finish(ops.conv(x, filters, window))

    def step_winograd(self, x):
        x = ops.matmul(x, self.weights(x.shape[-1], 24))
        window = ops.window(x.shape[1:3], (3, 3), padding="same_upper")
        return self.finish(ops.conv(x, self.weights(3, 3, 24, self.choose(16, 40, 80)), window))

    def step_depthwise(self, x):
        window, channels = self.window(x), x.shape[-1]
        return self.finish(ops.conv(x, self.weights(*window.size, 1, channels), window, channels))

    def step_transposed(self, x):
        size, stride, channels = self.choose(2, 3, 4), self.choose(1, 2), x.shape[-1]
        before = self.choose(0, (size - 1) // 2)
        slides = [
            Slide((extent - 1) * stride + size - 2 * before, extent, size, stride, 1, before)
            for extent in x.shape[1:3]
        ]
        groups, depth = self.choose((1, 5), (1, 16), (channels, 1))
        filters = self.weights(size, size, depth, channels)
        return ops.conv_transpose(x, filters, Window(tuple(slides)), groups)

    def step_pool(self, x):
        window = ops.window(x.shape[1:3], (3, 2), [self.choose(1, 2)] * 2, padding="same_upper")
        return self.choose(ops.max_pool, ops.average_pool, ops.sum_pool)(x, window)

    def step_normalise(self, x):
        axes = self.choose([1], [2], [3], [1, 2], [0, 1, 2], [0, 2], [2, 3])
        return x - self.choose(ops.reduce_mean, ops.reduce_max)(x, axes, keep=True)

    def step_turned(self, x):
        """Work along a free axis that lies last in memory."""
        order = [int(each) for each in self.random.permutation(4)]
        y = ops.transpose(x, order)
        flat = ops.cumulative("add", ops.reshape(y, [*y.shape, 1]), -1)
        y = ops.reshape(flat, y.shape)
        y = self.choose(ops.softmax, ops.tanh, lambda y: y - ops.reduce_mean(y, 0, keep=True))(y)
        return ops.transpose(y, np.argsort(order))

    def step_attention(self, x):
        scores = ops.matmul(x, ops.move_axis(x, -1, -2)) / x.shape[-1]
        if self.choose(True, False):
            positions = ops.arange(x.shape[2])
            scores = ops.where(ops.expand_axis(positions, 1) >= positions, scores, -30)
        return ops.matmul(ops.softmax(scores), x)

    def step_slice(self, x):
        start, stop, step = self.choose((1, None, 1), (None, -1, 1), (None, None, -1), (0, None, 2))
        return ops.slice_axis(x, self.choose(1, 2), start, stop, step)

    def step_pad(self, x):
        pads = [(0, 0), *[(self.choose(0, 1), self.choose(0, 1))] * 2, (0, 0)]
        return rearrange.pad(x, pads, self.choose("constant", "edge", "symmetric", "wrap"))

    def step_concat(self, x):
        return ops.concat([x, ops.tanh(x)], self.choose(0, 1, 2, 3))

    def step_regroup(self, x):
        batch, height, width, channels = x.shape
        shape = self.choose((1, batch * height, width), (batch, width, -1), (height, 1, -1))
        return ops.reshape(x, (*shape, channels))

    def step_resize(self, x):
        mode, rule = (
            self.choose("nearest", "linear", "cubic"),
            self.choose("half_pixel", "asymmetric"),
        )
        sizes = self.choose([2 * n for n in x.shape[1:3]], [n + 1 for n in x.shape[1:3]], [3, 4])
        return resize.resize(x, (1, 2), sizes, resize.Resampling(mode, rule, "floor"))

    def step_skip(self, x):
        """Down and up again, which fits only where the sides are even."""
        half = ops.max_pool(x, ops.window(x.shape[1:3], (2, 2), (2, 2), padding="same_upper"))
        whole = resize.resize(half, (1, 2), [2 * n for n in half.shape[1:3]], resize.Resampling())
        return x + ops.slice(whole, [slice(None), *map(slice, x.shape[1:3])])

    def step_index(self, x):
        axis = self.choose(0, 1, 2)
        places = ops.arange(x.shape[axis])
        shuffled = ops.argsort(ops.remainder(places * 7, 5))
        y = ops.gather(x, shuffled, axis)
        return ops.scatter(y, places / 2, ops.cumulative("add", x, axis) / x.shape[axis], axis)

    def step_bytes(self, x):
        pattern = ops.cast(ops.reshape(ops.arange(x.size), x.shape), np.int8) & 3
        return x + ops.cast(ops.move_axis(ops.move_axis(pattern, 1, 3) > 1, 3, 1), np.float32)

    def step_recurrent(self, x):
        channels = x.shape[-1]
        sequence = ops.reshape(ops.move_axis(x, 2, 0), (x.shape[2], -1, channels))
        weights = [self.weights(channels, channels) * 0.5 for _ in range(2)]
        y, _ = recurrent.rnn(sequence, *weights, reverse=self.choose(True, False))
        return ops.move_axis(ops.reshape(y, (x.shape[2], *x.shape[:2], channels)), 0, 2)


STEPS = [name for name in dir(Steps) if name.startswith("step_")]


def channels_of(seed):
    return CHANNELS[seed % len(CHANNELS)]


def random_function(seed, x):
    """Its result and, for an odd seed, a gradient. `x` has `channels_of(seed)` channels."""
    steps, y = Steps(seed), x
    # Every step leads at some seed, where nothing before it has made the tensor empty.
    for name in [
        STEPS[seed % len(STEPS)],
        *(steps.choose(*STEPS) for _ in range(seed // len(STEPS) % 3)),
    ]:
        if y.size:
            y = getattr(steps, name)(y)
    if seed % 2 and y.size:
        return [y, *pull_back([y], [ops.cos(y)], [x])]
    return [y]
