"""Run the neural-network file you already ship, and fine-tune it on the device.

The public interface is the names listed here, and the modules that docs/reference.md lists.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shohin.errors import (
    CheckpointError,
    InputError,
    MemoryBudgetError,
    ModelError,
    ShohinError,
    UnsupportedError,
)
from shohin.forking import no_fork as _no_fork

if _TYPE_CHECKING:
    from shohin.language.model import LanguageModel
    from shohin.model import Model, load
    from shohin.quantizing.calibration import quantize
    from shohin.quantizing.report import QuantizationReport
    from shohin.specs import TensorSpec
    from shohin.training.optimizers import SGD, Adam, AdamW
    from shohin.training.plan import Plan
    from shohin.training.results import Epoch, Evaluation, History
    from shohin.training.trainer import Trainer

__version__ = "0.1.0"
__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CheckpointError",
    "Epoch",
    "Evaluation",
    "History",
    "InputError",
    "LanguageModel",
    "MemoryBudgetError",
    "Model",
    "ModelError",
    "Plan",
    "QuantizationReport",
    "ShohinError",
    "TensorSpec",
    "Trainer",
    "UnsupportedError",
    "load",
    "quantize",
]

# Imported on first use, so that a program which only infers never pays for training.
_HOMES = {
    "LanguageModel": "language.model",
    "Model": "model",
    "load": "model",
    "quantize": "quantizing.calibration",
    "QuantizationReport": "quantizing.report",
    "TensorSpec": "specs",
    "SGD": "training.optimizers",
    "Adam": "training.optimizers",
    "AdamW": "training.optimizers",
    "Trainer": "training.trainer",
    "Plan": "training.plan",
    "Epoch": "training.results",
    "Evaluation": "training.results",
    "History": "training.results",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'shohin' has no attribute {name!r}")
    with _no_fork():
        found = globals()[name] = getattr(_import_module(f"shohin.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
