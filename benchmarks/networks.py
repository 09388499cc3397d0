"""PyTorch definitions of the benchmark networks. ResNet's names are those of timm's weights."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def convolution(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, width, stride, bottleneck):
        super().__init__()
        self.outputs = width * 4 if bottleneck else width
        layers = [(inputs, width, 3, stride), (width, width, 3)]
        if bottleneck:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, self.outputs, 1)]
        self.depth = len(layers)
        for number, layer in enumerate(layers, 1):
            setattr(self, f"conv{number}", convolution(*layer))
            setattr(self, f"bn{number}", nn.BatchNorm2d(layer[1]))
        self.downsample = nn.Identity()
        if stride > 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                convolution(inputs, self.outputs, 1, stride), nn.BatchNorm2d(self.outputs)
            )

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number == self.depth:
                y += self.downsample(x)
            y = y.relu_()
        return y


class ResNet(nn.Module):
    def __init__(self, depths, bottleneck):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        channels = 64
        for stage, depth in enumerate(depths):
            blocks = []
            for number in range(depth):
                stride = 2 if stage and not number else 1
                blocks.append(Residual(channels, 64 << stage, stride, bottleneck))
                channels = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


def unit(inputs, outputs, size, stride=1, groups=1, activation=nn.ReLU6):
    layers = [convolution(inputs, outputs, size, stride, groups), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([activation(inplace=True)] if activation else []))


class Excite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, channels // 4, 1),
            nn.ReLU(),
            nn.Conv2d(channels // 4, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x):
        return x * self.gate(x)


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion, size=3, excite=False):
        super().__init__()
        hidden = inputs * expansion
        activation = nn.Hardswish if excite else nn.ReLU6
        self.skip = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            *([unit(inputs, hidden, 1, activation=activation)] if expansion > 1 else []),
            unit(hidden, hidden, size, stride, hidden, activation),
            *([Excite(hidden)] if excite else []),
            unit(hidden, outputs, 1, activation=None),
        )

    def forward(self, x):
        return x + self.layers(x) if self.skip else self.layers(x)


def mobile_network(stages, **block_options):
    """`stages` lists (expansion, channels, blocks, stride)."""
    layers, channels = [unit(3, 32, 3, 2)], 32
    for expansion, outputs, blocks, stride in stages:
        for number in range(blocks):
            step = 1 if number else stride
            layers.append(InvertedResidual(channels, outputs, step, expansion, **block_options))
            channels = outputs
    head = [unit(channels, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)


def calibrated(network, shape=(8, 3, 224, 224)):
    """Take BatchNorm's statistics from one random batch, so that activations keep their scale."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.randn(shape))
    return network.eval()


def folded(network):
    """Fold each BatchNorm into the convolution before it, as the ONNX exporter does."""
    for parent in list(network.modules()):
        children = list(parent.named_children())
        for (first, conv), (second, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return network
