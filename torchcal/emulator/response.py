"""An emulator's mathematics: principal components of the outputs, with a Gaussian process on each.

As in Higdon et al., JASA 103, 570 (2008).
"""

import torch
from torch import Tensor, nn

from torchcal.arrays import as_tensor, hold
from torchcal.emulator.surface import Surface, fit_hyperparameters, optimism_of
from torchcal.io.savable import Record
from torchcal.models.surrogate import Surrogate

_UNEXPLAINED = 1e-5  # the share of the variance that the components leave out by default
_ROUNDING = 1e-24  # a component with a smaller share is no more than rounding
_MOST_COMPONENTS = 20
_ARRAYS = ("design", "average", "spread", "basis", "residuals", "truncated")


class Response(Surrogate):
    """outputs = average + scores(θ) · basis, plus what the components leave out. Methods take rows of θ.

    `average` and `basis` are its parameters. The processes that give the scores are constants.
    """

    design: Tensor
    centre: Tensor
    width: Tensor
    spread: Tensor
    residuals: Tensor
    truncated: Tensor  # a root of the covariance of the residuals

    def __init__(self, scores: Tensor, optimism: Tensor, hyperparameters: Tensor, **arrays: Tensor) -> None:
        design = arrays["design"]
        super().__init__(design, len(arrays["average"]))
        hold(self, centre=design.mean(0), width=design.std(0), design=design)
        hold(self, spread=arrays["spread"], residuals=arrays["residuals"], truncated=arrays["truncated"])
        self.average = nn.Parameter(arrays["average"].clone())
        self.basis = nn.Parameter(arrays["basis"].clone())
        self.surface = Surface(self.standardised(design), scores, hyperparameters, optimism)
        self.work_per_row = 2 * self.surface.weights.numel()

    @classmethod
    def fitted(cls, design: Tensor, outputs: Tensor, components: int | None, device: torch.device) -> "Response":
        """From tensors of the CPU. The hyperparameters, which are nearly all the work, are sought on `device`."""
        average = outputs.mean(0)
        spread = outputs.std(0) * (outputs != outputs[0]).any(0)
        root_n = len(design) ** 0.5
        standardised = torch.where(spread > 0, (outputs - average) / spread, 0)
        left, sizes, right = torch.linalg.svd(standardised, full_matrices=False)
        remaining = sizes.square().flip(0).cumsum(0).flip(0) / sizes.square().sum()
        negligible = _ROUNDING if components else _UNEXPLAINED
        count = min(components or _MOST_COMPONENTS, int((remaining > negligible).sum()))
        scores = left * root_n
        basis = sizes[:, None] * right * spread / root_n
        left_out = {"truncated": basis[count:], "residuals": scores[:, count:] @ basis[count:]}
        arrays = {"design": design, "average": average, "spread": spread, "basis": basis[:count]}
        scores = scores[:, :count]
        inputs = ((design - design.mean(0)) / design.std(0)).to(device)
        hyperparameters = torch.stack([fit_hyperparameters(inputs, column) for column in scores.mT.to(device)])
        return cls(scores, optimism_of(design), hyperparameters, **arrays, **left_out)

    def standardised(self, theta: Tensor) -> Tensor:
        return (theta - self.centre) / self.width

    def mean(self, theta: Tensor) -> Tensor:
        return self.average.to(theta) + self.surface.means(self.standardised(theta)) @ self.basis.to(theta)

    def variance(self, theta: Tensor) -> Tensor:
        variances = self.surface.variances(self.standardised(theta))
        return variances @ self.basis.to(theta).square() + self.truncated.square().sum(0)

    def covariance(self, theta: Tensor) -> Tensor:
        variances = self.surface.variances(self.standardised(theta))
        basis = self.basis.to(theta)
        return (basis.mT * variances[:, None]) @ basis + self.truncated.mT @ self.truncated

    def record(self) -> Record:
        """Without the factors, which are runs × runs for each component and quick to make again."""
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return arrays | {name: getattr(self.surface, name) for name in ("scores", "hyperparameters", "optimism")}

    @classmethod
    def from_record(cls, record: Record) -> "Response":
        record = {"optimism": [1.0]} | record  # which format 1 lacks
        return cls(**{name: as_tensor(values) for name, values in record.items()})
