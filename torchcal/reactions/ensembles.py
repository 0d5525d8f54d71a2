"""The published samples of global potentials: KDUQ, CHUQ and WLH."""

import json
import os
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from torch.distributions import MultivariateNormal

from torchcal.errors import InputError
from torchcal.parameters import Parameter
from torchcal.reactions.chapel_hill import ChapelHill89
from torchcal.reactions.global_form import GlobalPotential, SolverOptions
from torchcal.reactions.koning_delaroche import KoningDelaroche
from torchcal.reactions.whitehead_lim_holt import WhiteheadLimHolt

FORMS = {"koning_delaroche": KoningDelaroche, "chapel_hill": ChapelHill89, "whitehead_lim_holt": WhiteheadLimHolt}
# Some of WLH's coefficients are tied exactly, which no density allows. Each gets this share of its variance to itself.
_SLACK = 1e-4


class Ensemble:
    """Samples of every coefficient of a global potential, from `load_ensemble`.

    Its `params` are held at the mean and have no priors of their own. One that keeps its sign in all samples is bounded
    to that sign.

    Args:
        form: The class of its models, such as `KoningDelaroche`.
        samples: (draws, coefficients), in the order of `params`.
    """

    def __init__(self, form: type[GlobalPotential], samples: np.ndarray) -> None:
        self.form = form
        self.samples = samples
        self.params = [
            Parameter(
                name, bounds=(0 if column.min() > 0 else None, 0 if column.max() < 0 else None), value=column.mean()
            )
            for name, column in zip(form.form.coefficients, samples.T, strict=True)
        ]

    def model(self, quantity: str = "dXS/dA", **settings: Unpack[SolverOptions]) -> GlobalPotential:
        """Of `quantity`, with `settings` as for `ElasticXS`. Call its predictor with `*samples.T` to propagate them."""
        return self.form(quantity, self.params, **settings)

    @property
    def prior(self) -> tuple[list[Parameter], MultivariateNormal]:
        """For `tc.Problem(..., priors=[ensemble.prior])`: the normal with the samples' mean and covariance."""
        draws, count = self.samples.shape
        if draws <= count:
            raise InputError(f"A prior on {count} coefficients needs more samples than that, not {draws}.")
        correlation = (1 - _SLACK) * np.corrcoef(self.samples.T) + _SLACK * np.eye(count)
        # The coefficients differ in size by ten powers of ten, so it is their correlation that is factored.
        factor = self.samples.std(0, ddof=1)[:, None] * np.linalg.cholesky(correlation)
        return self.params, MultivariateNormal(torch.tensor(self.samples.mean(0)), scale_tril=torch.tensor(factor))

    def __repr__(self) -> str:
        return f"Ensemble({self.form.__name__}, {len(self.samples)} samples)"


def load_ensemble(path: str | os.PathLike[str]) -> Ensemble:
    """Reads the published samples of KDUQ, CHUQ or WLH, and tells which it is from their names.

    Args:
        path: A folder with `0/parameters.json` and so on, as they are distributed, or one such file.

    Example:
        ```python
        kduq = load_ensemble("data/KDUQFederal")
        draws = kduq.model("dXS/dA").bind(angles, meta)(*kduq.samples.T)
        ```
    """
    path = Path(path).expanduser()
    files = [path] if path.is_file() else sorted(path.glob("*/parameters.json"), key=lambda f: f.parent.name.zfill(9))
    if not files:
        raise InputError(f"{path} is neither a JSON file nor a folder of samples such as 0/parameters.json.")
    samples = [_numbers_in(file) for file in files]
    form = max(FORMS.values(), key=lambda f: sum(c.key in samples[0] for c in f.form.coefficients.values()))
    keys = [c.key for c in form.form.coefficients.values()]
    for file, sample in zip(files, samples, strict=True):
        if missing := [key for key in keys if not np.isfinite(sample.get(key, np.nan))]:
            raise InputError(f"{file} is not a sample of KDUQ, CHUQ or WLH like the others: it lacks {missing[0]}.")
    return Ensemble(form, np.array([[sample[key] for key in keys] for sample in samples]))


def _numbers_in(file: Path) -> dict[str, float]:
    """Some files nest their names as {"group": {"name": ...}}, and others join them as "group_name"."""
    try:
        (entries,) = pd.json_normalize([json.loads(file.read_bytes())], sep="_").to_dict("records")
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is not a JSON object of coefficients: {error}") from None
    return {key: float(value) for key, value in entries.items() if isinstance(value, int | float)}
