"""A data set beside its model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcal import terms
from torchcal.arrays import Numbers, UserData, as_numpy, as_tensor, hold, numeric_or_opaque
from torchcal.copies import on_copies, separate
from torchcal.declarations.dataset import Dataset
from torchcal.errors import InputError
from torchcal.execution import Context, failure
from torchcal.models import Model
from torchcal.modes import default_dtype
from torchcal.parameters import Parameter, unique
from torchcal.terms.term import Points
from torchcal.transforms import Learned, Transform, as_transform, identity


@dataclass(eq=False, init=False, repr=False)
class Comparison(Points):
    """Says that a model should match a data set.

    Its attributes `y` and `y_err` are in its space, the errors by the delta method. The model stays in physical units.

    Args:
        data: The measurements.
        model: Their prediction, which is bound to their x and meta.
        space: The scale on which the two are compared, such as `tc.transforms.log`. By default that of y itself.
        learned: Where a `tc.transforms.Learned` space is kept, since it moves with θ. `space` is then the identity.

    Example:
        ```python
        posterior = tc.sample(tc.Problem(tc.Comparison(data, decay, space=tc.transforms.log)))
        ```
    """

    data: Dataset
    model: Model
    space: Transform
    learned: Learned | None

    def __init__(
        self,
        data: Dataset,
        model: Model,
        space: Transform | Callable[[Tensor], Tensor] | None = None,
        learned: Learned | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(data, Dataset) or not isinstance(model, Model):
            raise InputError(
                f"Comparison takes a Dataset and a Model, not {type(data).__name__} and {type(model).__name__}."
            )
        if isinstance(space, Learned):
            learned = space
            space = None
        self.data = data
        self.model = model
        self.space = as_transform(space)
        self.learned = learned
        if learned is not None and self.space.fn is not identity.fn:
            raise InputError(f"A comparison has one space, not both {self.space} and {learned}. Pass learned=None.")
        if self.space.params:
            raise InputError(
                f"A comparison's space cannot have parameters unless it is a tf.Learned. "
                f"Apply it to the model: model | {self.space}."
            )
        y = as_tensor(as_numpy(data.y))
        self.y: Tensor  # declared here, or the dataclass would take these for fields
        self.slope: Tensor
        self.y_err: Tensor
        with failure(f"the space {self.space}"), default_dtype(torch.float64):
            hold(self, y=self.space(y), slope=self.space.derivative(y))
            self._require_pointwise(y)
        hold(self, y_err=self.slope.abs() * as_tensor(as_numpy(data.y_err)))
        self.predictor = model.bind(data.x, data.meta)

    def _require_pointwise(self, y: Tensor) -> None:
        """By plain autograd, as the first use of torch.func takes a second to import."""
        with torch.inference_mode(False), torch.enable_grad():
            weights = torch.linspace(1, 2, len(y))
            y = y.clone().requires_grad_()
            mapped = on_copies(self.space.fn, y)
            if mapped.shape == y.shape:
                slope, weighted = (
                    torch.autograd.grad((w * mapped).sum(), y, retain_graph=True)[0] for w in (1, weights)
                )
                if torch.allclose(weighted, weights * slope, atol=0, equal_nan=True):
                    return
        raise InputError(
            f"The space {self.space} mixes points. It must map each y alone; close over any mean or scale."
        )

    @property
    def label(self) -> str:
        """The data set's label."""
        return self.data.label

    @property
    def params(self) -> list[Parameter]:
        """The model's parameters, and then those of a learned space."""
        return unique(self.model.params, [] if self.learned is None else self.learned.params)

    def forward(self, *values: ArrayLike) -> Numbers:
        """The prediction in comparison space, at the `values` of the model's parameters or else at the held ones."""
        return self.space(self._physical(values))

    def _physical(self, values: tuple[ArrayLike, ...]) -> Numbers:
        """Values of the learned space come last, and do not change the prediction."""
        return self.predictor(*(values[: len(self.model.params)] if len(values) == len(self.params) else values))

    def reported_terms(self) -> list[terms.Term]:
        """The data set's reported offset and normalisation errors, as modes."""
        reported = ((terms.offset, self.data.offset_err), (terms.normalization, self.data.norm_err))
        return [
            helper(magnitude=size, on=self) for helper, size in reported if size is not None and as_numpy(size).any()
        ]

    def read(self, name: str) -> UserData:
        """The entry `name` of this comparison's context, such as "x" or "y_err", if it is the same for every θ."""
        if name == "x":
            x = self.data.x
            return numeric_or_opaque(as_numpy(x) if isinstance(x, Tensor) else separate(x))
        if name == "meta":
            return frozenset(self.data.meta)
        if name.startswith("meta:"):
            return self._meta(name.removeprefix("meta:"))
        values = as_numpy(self.slope) * as_numpy(self.data.y) if name == "y_scale" else as_numpy(getattr(self, name))
        # Only masked points can be outside the space, and their NaN would reach the gradient.
        return as_tensor(np.nan_to_num(values, posinf=0, neginf=0))

    def _meta(self, key: str) -> UserData:
        if key not in self.data.meta:
            raise InputError(
                f"A term reads meta({key!r}), but the meta of {self.data} has only {list(self.data.meta)}."
            )
        value = numeric_or_opaque(self.data.meta[key])
        if isinstance(value, Tensor):
            return value if value.shape[:1] == (len(self),) else value.expand(len(self), *value.shape)
        return np.full(len(self), separate(value), dtype=object)

    def context(self, *values: ArrayLike) -> Context:
        """What a term on this comparison sees, at the `values` of the model's parameters or else at the held ones."""

        def read(name: str) -> UserData:
            if name not in ("ym", "ym_scale"):
                return value.to(self.y.device) if isinstance(value := self.read(name), Tensor) else value
            physical = as_tensor(self._physical(values))
            return self.space(physical) if name == "ym" else physical * self.space.derivative(physical)

        return Context(read, len(self))

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"Comparison({self.data}, {self.model}, space={self.learned or self.space})"
