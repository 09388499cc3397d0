import math

import pytest

from shohin.errors import InputError
from shohin.specs import TrainingSettings
from shohin.training.optimizers import SGD, Adam, AdamW, default_optimizer, optimizer_settings
from shohin.training.schedules import Schedule

PARAMETERS = {"conv.weight": (8, 3, 3, 3), "conv.bias": (8,), "fc.weight": (5, 8), "fc.bias": (5,)}


@pytest.mark.parametrize("ours", [SGD, Adam, AdamW])
def test_defaults_are_pytorchs(ours):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.optim, ours.__name__)([torch.zeros(1)]).defaults
    settings = {name: value for name, value in vars(ours()).items() if name != "eps_first"}
    assert settings == {name: theirs[name] for name in settings}
    assert optimizer_settings(ours()).kind == ours.__name__.lower()


@pytest.mark.parametrize(
    "make",
    [
        lambda: SGD(-1),
        lambda: SGD(0.1, momentum=1),
        lambda: Adam(math.nan),
        lambda: Adam("0.1"),
        lambda: Adam(betas=(0.9,)),
        lambda: AdamW(betas=(0.9, 1.0)),
        lambda: optimizer_settings("adam"),
    ],
)
def test_bad_optimizers_are_refused(make):
    with pytest.raises(InputError, match="expected"):
        make()


def test_the_default_rate_suits_what_is_trained():
    for train in ("all", "last:2", ["conv.*"], "conv.weight"):
        assert default_optimizer(None, train, PARAMETERS) == AdamW(5e-5)
    for train in ("head", "last:1", "bias", "lora:4", ["fc.*", "*.bias"]):
        assert default_optimizer(None, train, PARAMETERS) == AdamW(1e-3)


def test_the_files_own_optimizer_comes_first():
    own = TrainingSettings(optimizer="adam", learning_rate=0.5, epsilon=1e-7, epsilon_first=True)
    assert default_optimizer(own, "all", PARAMETERS) == Adam(0.5, eps=1e-7, eps_first=True)


@pytest.mark.parametrize(
    ("text", "warmup", "scales"),
    [
        ("constant", 0, [1, 1, 1, 1, 1, 1]),
        ("constant", 4, [0.25, 0.5, 0.75, 1, 1, 1]),
        ("step", 0, [1, 1, 0.1, 0.1, 0.01, 0.01]),
        ("step:3:0.5", 0, [1, 1, 1, 0.5, 0.5, 0.5]),
        ("exponential:2:0.25", 0, [1, 0.5, 0.25, 0.125, 0.0625, 0.03125]),
        ("linear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("linear:2:0.5", 0, [1, 0.75, 0.5, 0.5, 0.5, 0.5]),
        ("cosine", 3, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ("cosine::0.2", 3, [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
    ],
)
def test_schedules(text, warmup, scales):
    schedule = Schedule.parse(text, warmup)
    assert [schedule.scale(step, 6) for step in range(6)] == pytest.approx(scales)


@pytest.mark.parametrize("text", ["sine", "sine:1:1", "step:0", "step:x", "step:1:2", "constant:1"])
def test_bad_schedules_are_refused(text):
    with pytest.raises(InputError, match="expected constant, or step"):
        Schedule.parse(text, 0)
