"""What the models of a formula share."""

from torch import Tensor

from torchcal.errors import InputError
from torchcal.formula.coefficients import Coefficients
from torchcal.formula.table import Table
from torchcal.io.fitted import Fitted
from torchcal.io.savable import Record
from torchcal.verdict import Verdict

TRAINED = "The coefficients have been trained since the fit, whose errors and smoothing parameters are still in use."


class Regression(Fitted):
    """A fitted module whose coefficients are `beta`, with the value `beta.value`."""

    UNFITTED = "This {} is not fitted. Call .fit(frame) first."
    beta: Coefficients
    _messages: list[str]

    @property
    def verdict(self) -> Verdict:
        """Whether the fit can be trusted."""
        self._require_fitted()
        return Verdict(self._messages, [] if self.beta.is_as_fitted else [TRAINED])

    def _coef(self, table: Table) -> Tensor:
        """The held coefficients, with no graph if the result is going to be NumPy."""
        self._require_fitted()
        return self._held() if table.has_tensors else self._held().detach()

    def _held(self) -> Tensor:
        return self.beta.value

    def _restore_held(self, record: Record) -> None:
        if "held" in record:  # in format 1 they could not differ from the fitted ones
            self.beta.assign(record["held"])


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level is a probability between 0 and 1, such as 0.95, not {level}.")


def standard_error(variance: Tensor) -> Tensor:
    """With a finite gradient where it is zero."""
    return variance.where(variance > 0, 1).sqrt() * (variance > 0) + 0 * variance
