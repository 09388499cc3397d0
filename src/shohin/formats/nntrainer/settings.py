"""The reserved sections: loss, optimiser, schedule, data and where weights are saved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from shohin.errors import ModelError
from shohin.formats.nntrainer.document import Section
from shohin.formats.nntrainer.network import LOSS_LAYERS, Network, Output
from shohin.specs import TrainingSettings

_RATE_KEYS = ("learning_rate", "decay_rate", "decay_steps")
_ADAM_KEYS = ("beta1", "beta2", "epsilon")
_SAVE_KEYS = ("save_path", "save_best_path")
_MODEL_KEYS = (
    *("type", "epochs", "batch_size", "loss", *_SAVE_KEYS, "continue_train"),
    *("memory_optimization", "fsu", "fsu_path", "fsu_lookahead", "loss_scale"),
    *("clip_grad_by_norm", "input_layers", "label_layers"),
    *("model_tensor_type", "tensor_format", "optimizer", *_RATE_KEYS, *_ADAM_KEYS),
)
_OPTIMIZER_KEYS = {
    "sgd": (),
    "adam": (*_ADAM_KEYS, "torch_ref"),
    "adamw": (*_ADAM_KEYS, "torch_ref", "weight_decay"),
}
_RAMP_KEYS = ("max_learning_rate", "min_learning_rate", "decay_steps")
_SCHEDULE_KEYS = {
    "constant": ("learning_rate",),
    "exponential": _RATE_KEYS,
    "step": ("learning_rate", "iteration"),
    "linear": _RAMP_KEYS,
    "cosine": _RAMP_KEYS,
}
_DATA_SECTIONS = {"train_set": "traindata", "valid_set": "validdata", "test_set": "testdata"}
_OUR_LOSSES = {"mse": "mse", "cross_softmax": "cross_entropy", "cross_sigmoid": "bce"}


def _warned(settings: TrainingSettings, warning: str) -> TrainingSettings:
    return replace(settings, warnings=(*settings.warnings, warning))


def refused(settings: TrainingSettings, refusal: str) -> TrainingSettings:
    return replace(settings, refusals=(*settings.refusals, refusal))


def _with_schedule(settings: TrainingSettings, kind: str, keys: Section) -> TrainingSettings:
    """Later rates are kept as factors of the first, so that the user's own rate scales them all."""
    first = "max_learning_rate" if kind in ("linear", "cosine") else "learning_rate"
    if kind == "constant":
        return replace(settings, learning_rate=keys.number(first, settings.learning_rate))
    if kind == "step":
        (rate, *later), steps = keys.numbers(first), keys.integers("iteration", least=0)
        if len(steps) != len(later) or any(a >= b for a, b in pairwise(steps)):
            raise keys.wrong("iteration", "rising numbers, one fewer than learning_rate has")
    elif kind == "exponential":
        rate, steps = keys.number(first, settings.learning_rate), [keys.integer("decay_steps")]
        later = [rate * keys.number("decay_rate")]
        if later[0] > rate:
            raise keys.wrong("decay_rate", "a number from 0 to 1")
    else:
        rate, steps = keys.number(first), [keys.integer("decay_steps")]
        later = [keys.number("min_learning_rate")]
    if rate < 1e-30:
        raise keys.wrong(first, "a first rate above 0")
    return replace(
        settings,
        learning_rate=rate,
        schedule={"step": "piecewise", "cosine": "cosine_restarts"}.get(kind, kind),
        schedule_steps=tuple(steps),
        schedule_factors=tuple(each / rate for each in later),
    )


def _with_optimizer(
    settings: TrainingSettings, reserved: Mapping[str, Section]
) -> TrainingSettings:
    model, keys = reserved["model"], reserved.get("optimizer")
    if "optimizer" in model:
        if keys is not None:
            raise ModelError(f"{keys.place()}: the optimizer is on {model.place('optimizer')} too")
        keys, kind = model, model.choice("optimizer", _OPTIMIZER_KEYS)
    else:
        for key in (key for key in (*_RATE_KEYS, *_ADAM_KEYS) if key in model):
            advice = "has no effect in [Model], as in NNTrainer; move it to [Optimizer]"
            settings = _warned(settings, f"{model.place(key)}: {key} {advice}")
        if keys is None:
            return settings
        kind = keys.choice("type", _OPTIMIZER_KEYS, "adam")
        keys.allow(("type", *_RATE_KEYS, *_OPTIMIZER_KEYS[kind]), ["iteration"])
    settings = replace(
        settings,
        optimizer=kind,
        learning_rate=1e-4 if kind == "sgd" else 1e-3,
        betas=(keys.number("beta1", 0.9, below=1), keys.number("beta2", 0.999, below=1)),
        epsilon=keys.number("epsilon", 1e-8 if kind == "adamw" else 1e-7),
        epsilon_first=not keys.flag("torch_ref"),
        weight_decay=keys.number("weight_decay", 0.0),
    )
    scheduler = reserved.get("learningratescheduler")
    if scheduler and (twice := [key for key in (*_RATE_KEYS, "iteration") if key in keys]):
        skipped = f"{keys.place(twice[0])}: [{scheduler.title}] takes the place of {twice[0]}"
        return _warned(settings, skipped)
    if "iteration" in keys:  # NNTrainer saves a schedule's keys among the optimiser's.
        return _with_schedule(settings, "step", keys)
    decays = "decay_rate" in keys or "decay_steps" in keys
    return _with_schedule(settings, "exponential" if decays else "constant", keys)


def _loss_layer(network: Network, output: Output) -> str | None:
    kind, keys = network.loss_layer(output.node), output.node.keys
    if kind is None and network.loss == "cross":
        kind = "cross_" + keys.text("activation", "none").lower()
        if kind not in LOSS_LAYERS:
            raise ModelError(
                f"{keys.place('activation')}: with loss = cross, the last layer [{keys.title}] "
                "needs the activation softmax or sigmoid"
            )
    return kind


def _with_loss(settings: TrainingSettings, network: Network) -> TrainingSettings:
    kinds = [_loss_layer(network, output) for output in network.outputs]
    kind, output = kinds[0], network.outputs[0]
    inner = [
        n for n, node in network.nodes.items() if node.kind in LOSS_LAYERS and network.users[n]
    ]
    if inner:
        return refused(settings, f"other layers follow the loss layer {inner[0]!r}")
    if any(kinds[1:]):
        names = ", ".join(repr(each.name) for each in network.outputs)
        return refused(settings, f"there is a loss on several outputs ({names}), and one can train")
    if kind is None:
        return settings
    # Shohin's losses average over a sample's positions, where some of NNTrainer's sum.
    _, channels, height, width = output.value.shape
    if kind == "constant_derivative":
        size = math.prod((channels, height, width))
        return replace(
            settings, loss=f"output:{output.name}", loss_factor=size, sum_over_batch=True
        )
    sums_rows = kind == "cross_softmax" or output.node.keys.flag("distribute")
    factor = channels * height if sums_rows else 1
    return replace(settings, loss=_OUR_LOSSES[kind], loss_factor=factor)


def _with_weight_rules(settings: TrainingSettings, network: Network) -> TrainingSettings:
    weights = [weight for weight in network.weights.values() if not weight.is_statistic]
    trained = tuple(weight.name for weight in weights if weight.trained)
    limit = network.reserved["model"].number("clip_grad_by_norm", 0.0)  # It overrides the layers'.
    limits = {weight.name: limit or weight.clip_norm for weight in weights}
    for node in network.nodes.values():
        if node.kind != "dropout" and node.keys.number("dropout_rate", 0.0, below=1):
            place = node.keys.place("dropout_rate")
            settings = refused(settings, f"{place}: dropout inside {node.kind} is not supported")
    return replace(
        settings,
        trained=None if len(trained) == len(weights) else trained,
        batch_norm=len(weights) < len(network.weights),
        clip_norms={name: each for name, each in limits.items() if each},
        decays={weight.name: weight.decay for weight in weights if weight.decay},
        penalties={weight.name: weight.penalty for weight in weights if weight.penalty},
    )


def _data_files(reserved: Mapping[str, Section]) -> list[str | None]:
    old = reserved.get("dataset")
    if old is not None:
        old.allow((*_DATA_SECTIONS.values(), "buffersize", "labeldata"))
        old.text("traindata")
        old.integer("buffersize", 1)
    files = []
    for name, old_key in _DATA_SECTIONS.items():
        if (keys := reserved.get(name)) is None:
            files.append(old.path(old_key) if old and old_key in old else None)
            continue
        if old is not None:
            raise ModelError(f"{keys.place()}: [{keys.title}] cannot be used with [{old.title}]")
        keys.allow(("type", "path", "buffer_size"))
        keys.choice("type", ("file",))
        keys.integer("buffer_size", 1)
        files.append(keys.path("path"))
    return files


def _check_arithmetic(model: Section) -> None:
    model.only("model_tensor_type", "FP32-FP32")
    model.only("tensor_format", "NCHW")
    # The gradients are divided by the scale again, so in float32 it changes nothing.
    model.number("loss_scale", 1.0)
    model.flag("memory_optimization")
    model.integer("fsu_lookahead", 0, least=0)


def training_settings(network: Network, warnings: Sequence[str]) -> TrainingSettings:
    reserved, model = network.reserved, network.reserved["model"]
    model.allow(_MODEL_KEYS)
    _check_arithmetic(model)
    training, validation, test = _data_files(reserved)
    settings = TrainingSettings(
        batch_size=model.integer("batch_size", 1),
        epochs=model.integer("epochs", 1),
        training_data=training,
        validation_data=validation,
        test_data=test,
        save_paths=tuple(model.path(key) for key in _SAVE_KEYS if key in model),
        restarts=not model.flag("continue_train"),
        untrained=bool(network.weights),
        warnings=tuple(warnings),
    )
    if model.flag("fsu"):
        advice = "fsu is not supported; remove it, and give a memory budget instead"
        settings = refused(settings, f"{model.place('fsu')}: {advice}")
    settings = _with_optimizer(settings, reserved)
    if scheduler := reserved.get("learningratescheduler"):
        kind = scheduler.choice("type", _SCHEDULE_KEYS)
        scheduler.allow(("type", *_SCHEDULE_KEYS[kind]))
        settings = _with_schedule(settings, kind, scheduler)
    return _with_weight_rules(_with_loss(settings, network), network)
