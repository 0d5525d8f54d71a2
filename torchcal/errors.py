"""The library's own exceptions and warnings."""


class InputError(ValueError):
    """Something that the user supplied is wrong. The message names it and says what to do."""


class TorchcalWarning(UserWarning):
    """Base of the warnings below."""


class ConvergenceWarning(TorchcalWarning):
    """A fit did not converge, and its result is not to be trusted."""


class AccuracyWarning(TorchcalWarning):
    """A numerical solver misses the tolerance that was asked of it."""


class RangeWarning(TorchcalWarning):
    """A published formula is used outside the range for which it was published."""


class SpeedWarning(TorchcalWarning):
    """The result is right, but comes by a much slower way than it could. The message says what is in the way."""


def brief(error: BaseException) -> str:
    """Its type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
