"""The region in which a model has declared that it has a meaning."""

import torch
from torch import Tensor, nn

from torchcal.copies import on_copies
from torchcal.errors import InputError
from torchcal.execution import Setup, failure, require_arguments
from torchcal.models import Model
from torchcal.parameters import Gather
from torchcal.rows import over_rows


class Domain(nn.Module):
    """forward(θ) says which rows lie in it."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__()
        self.label = f"the domain of {model}"
        if not callable(model.domain):
            raise InputError(f"A model's domain= is a function of its parameters' values, not {model.domain!r}.")
        require_arguments(model.domain, [], model.params, f"The domain of {model}")
        self.fn = model.domain
        self.gather = Gather(setup.layout, [model.params])
        self.is_looped = False
        try:
            self(setup.probes)
        except Exception:  # such as `0 < a < b`, which vmap cannot follow
            self.is_looped = True
            with failure(self.label):
                self(setup.probes)

    def _contains(self, theta: Tensor, *values: Tensor) -> Tensor:
        inside = torch.as_tensor(on_copies(self.fn, *values), device=theta.device)
        if inside.dtype != torch.bool:
            raise InputError(f"Expected true or false from {self.label}, as from `a < b`, but got {inside.dtype}.")
        return inside.all()

    def forward(self, theta: Tensor) -> Tensor:
        theta = theta.detach()
        return over_rows(self._contains, [theta, *self.gather(theta)], (), self.is_looped).bool()
