"""Every error that Shohin raises on purpose."""


class ShohinError(Exception):
    """The base of all errors that Shohin raises on purpose."""


class ModelError(ShohinError):
    """The model file is missing, is no model, or is malformed."""


class UnsupportedError(ShohinError):
    """The model is valid but uses something that Shohin cannot run or train."""


class InputError(ShohinError):
    """An array, a data set or an option is not what was expected."""


class MemoryBudgetError(ShohinError):
    """No plan fits in the memory allowed. `minimum` is the smallest budget that does, in bytes."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.minimum)


class CheckpointError(ShohinError):
    """The state folder cannot be used or written."""
