"""The result of sampling."""

from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import torch

from torchcal.display import Report, Reported, to_precision
from torchcal.inference import convergence
from torchcal.inference.convergence import diagnostic
from torchcal.inference.mixing import rhat_and_ess
from torchcal.io import Savable
from torchcal.io.results import UNSAVED
from torchcal.io.savable import Record
from torchcal.parameters import Parameter
from torchcal.parameters.layout import element_names
from torchcal.parameters.results import Draws
from torchcal.verdict import Judged, Verdict

if TYPE_CHECKING:
    import xarray as xr
    from arviz import InferenceData

ArvizData: TypeAlias = "InferenceData | xr.DataTree"

_RECORDED = ("method", "seed", "evaluations", "messages", "log_z", "log_z_err", "notes")
_MOST_LISTED = 200  # rows of a summary
_ELEMENTS_OF_MANY = 10  # of each parameter, where there are more


@dataclass(eq=False, repr=False)
class Posterior(Reported, Draws, Judged, Savable):
    """Equally weighted draws. `posterior["name"]` has one parameter's.

    `arviz.from_netcdf` also opens the file that `save` writes.

    Args:
        chains: (chain, draw, ndim)
        shapes: Of each parameter, in the order of the columns.
        diverging: (chain, draw): whether the transition to each draw diverged.
        method, seed: As `tc.sample` would take them to repeat the run.
        evaluations: The number of points at which the density was computed.
        messages: Why the draws are not to be trusted. Empty if they are.
        log_z, log_z_err: The log evidence, without the problem's `log_jacobian()`, and its error, if the method gives
            them.
        labels: The name in `shapes` of each of the problem's parameters. It is not saved.
        notes: Advice that does not bear on convergence.
        derived: The last names in `shapes`, which were computed from the others: a problem's `tc.Derived`
            quantities, or a Pyro model's deterministic sites. The verdict does not cover them.
        predictive: For a Pyro model, new data at each observed site, and draws of the discrete sites and of what
            depends on them. Each is (chain, draw, ...), for every so many of the draws.
        observed: For a Pyro model, the data at each observed site.
    """

    KIND = "Posterior"

    chains: np.ndarray
    shapes: dict[str, tuple[int, ...]]
    diverging: np.ndarray
    method: str
    seed: int
    evaluations: int
    messages: list[str]
    log_z: float | None = None
    log_z_err: float | None = None
    labels: dict[Parameter, str] = field(default_factory=dict, metadata=UNSAVED)
    notes: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)
    predictive: dict[str, np.ndarray] = field(default_factory=dict)
    observed: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        """The `messages` and the `notes`."""
        return Verdict(self.messages, self.notes)

    @property
    def names(self) -> list[str]:
        """One for each column of `samples`, such as "m" or "a[0,1]"."""
        return [element for name, shape in self.shapes.items() for element in element_names(name, shape)]

    @property
    def samples(self) -> np.ndarray:
        """(n, ndim), in `names` order."""
        return self.chains.reshape(-1, self.chains.shape[-1])

    def __getitem__(self, key: str | Parameter) -> np.ndarray:
        """The draws of a parameter, (n, *shape), or of one element such as "a[0]"."""
        name = self._label(key) if isinstance(key, Parameter) else key
        if name in self.shapes:
            return self.samples[:, self._columns()[name]].reshape(-1, *self.shapes[name]).copy()
        if name in (names := self.names):
            return self.samples[:, names.index(name)].copy()
        elsewhere = ". Its draws are in posterior.predictive" if name in self.predictive else ""
        raise KeyError(f"{name!r} is not one of the parameters {list(self.shapes)}{elsewhere}")

    def _columns(self) -> dict[str, slice]:
        edges = pairwise(accumulate(map(prod, self.shapes.values()), initial=0))
        return {name: slice(*edge) for name, edge in zip(self.shapes, edges, strict=True)}

    def sites(self, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """The draws of each sampled parameter as a tensor of that `dtype`, by default torch's, for `Predictive`."""
        dtype = dtype or torch.get_default_dtype()
        return {name: torch.as_tensor(self[name], dtype=dtype) for name in self.shapes if name not in self.derived}

    def _label(self, param: Parameter) -> str:
        if param not in self.labels and param.is_auto_named and f"{param.name}_2" in self.shapes:
            raise KeyError(f"Several parameters had the name {param.name!r}. Ask for one of {list(self.shapes)}.")
        return self.labels.get(param, param.name)

    @cached_property
    def statistics(self) -> dict[str, np.ndarray]:
        """The columns of the summary, each with one entry for each of `names`."""
        return _statistics(self.chains)

    @cached_property
    def ess(self) -> float:
        """The smallest bulk effective sample size of a sampled column that varies."""
        sampled = sum(prod(shape) for name, shape in self.shapes.items() if name not in self.derived)
        chains = self.chains[..., :sampled]
        varies = np.ptp(chains, axis=(0, 1)) > 0
        return float(rhat_and_ess(chains)[1][varies].min()) if varies.any() else 0.0

    def summary(self) -> str:
        """The verdict, and a table with each parameter to the precision that its width warrants."""
        return repr(self)

    def _report(self) -> Report:
        names = self.names
        listed = list(range(len(names)))
        if len(names) > _MOST_LISTED:
            listed = [i for own in self._columns().values() for i in listed[own][:_ELEMENTS_OF_MANY]][:_MOST_LISTED]
        statistics = self.statistics if len(listed) == len(names) else _statistics(self.chains[..., listed])
        rows = [["", *statistics]]
        for i, *values, mcse, bulk, tail, rhat in zip(listed, *statistics.values(), strict=True):
            shown = (to_precision(value, sd=values[1]) for value in values)
            rows.append([names[i], *shown, f"{mcse:.2g}", f"{bulk:.0f}", f"{tail:.0f}", f"{rhat:.3f}"])
        lines = self.verdict.headed(
            f"{self.method}, seed {self.seed}, {len(self.chains)} chains of {self.chains.shape[1]} draws, "
            f"{self.diverging.sum()} divergent, {self.evaluations} evaluations"
        )
        if self.log_z is not None:
            lines.append(f"log Z = {self.log_z:.3f} +- {self.log_z_err:.3f}")
        left_out = len(names) - len(listed)
        return Report(lines, rows, [f"and {left_out} more, which `statistics` has"] if left_out else [])

    def _groups(self) -> "dict[str, xr.Dataset]":
        import xarray as xr

        count, length = self.diverging.shape
        coords = {"chain": np.arange(count), "draw": np.arange(length)}
        draws = {
            name: self.chains[..., own].reshape(count, length, *self.shapes[name])
            for name, own in self._columns().items()
        }
        variables = as_variables(draws, ["chain", "draw"])
        attrs = {"inference_library": "torchcal", "inference_library_version": version("torchcal")}
        stats = xr.Dataset({"diverging": (["chain", "draw"], self.diverging)}, coords)
        groups = {"posterior": xr.Dataset(variables, coords, attrs), "sample_stats": stats}
        if self.predictive:
            kept = next(iter(self.predictive.values())).shape[1]
            stride = ceil(length / kept)
            thinned = {"chain": coords["chain"], "draw": coords["draw"][::stride]}
            groups["posterior_predictive"] = xr.Dataset(as_variables(self.predictive, ["chain", "draw"]), thinned)
        if self.observed:
            groups["observed_data"] = xr.Dataset(as_variables(self.observed, []))
        return groups

    def to_datatree(self) -> "xr.DataTree":
        """An xarray DataTree in ArviZ's layout, with the groups of draws, divergences, new data and data."""
        import xarray as xr

        return xr.DataTree.from_dict(self._groups())

    def to_arviz(self) -> ArvizData:
        """ArviZ's own container: InferenceData before ArviZ 1.0, and a DataTree since."""
        try:
            import arviz
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError("to_arviz() needs torchcal's `arviz` extra, or `pip install arviz`.") from error

        tree = self.to_datatree()
        return arviz.from_datatree(tree) if arviz.__version__.startswith("0.") else tree

    def record(self) -> Record:
        variables = zip(self.shapes.items(), _variable_names(self.shapes), strict=True)
        parameters = [{"name": name, "shape": shape, "variable": variable} for (name, shape), variable in variables]
        sites = {"derived": self.derived, "predicted": list(self.predictive), "observed": list(self.observed)}
        recorded = {name: getattr(self, name) for name in _RECORDED}
        return {"parameters": parameters, **recorded, **{k: v for k, v in sites.items() if v}, **self._groups()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parameters = record["parameters"]
        diverging = record["sample_stats"]["diverging"]
        columns = [record["posterior"][p["variable"]].reshape(*diverging.shape, -1) for p in parameters]
        shapes = {p["name"]: tuple(p["shape"]) for p in parameters}
        return cls(
            np.concatenate(columns, -1),
            shapes,
            diverging,
            **{name: record[name] for name in _RECORDED},
            derived=list(record.get("derived", [])),
            predictive=_named(record.get("predicted", []), record.get("posterior_predictive", {})),
            observed=_named(record.get("observed", []), record.get("observed_data", {})),
        )


def _statistics(chains: np.ndarray) -> dict[str, np.ndarray]:
    samples = chains.reshape(-1, chains.shape[-1])
    low, median, high = np.quantile(samples, [0.025, 0.5, 0.975], axis=0)
    deviations = chains - median  # since sums of the draws themselves lose the digits that differ
    return {
        "mean": median + deviations.mean((0, 1)),
        "sd": deviations.std((0, 1), ddof=1),
        "2.5%": low,
        "50%": median,
        "97.5%": high,
        "mcse": diagnostic("mcse", deviations),
        "ess_bulk": diagnostic("ess", deviations),
        "ess_tail": diagnostic("ess", deviations, method="tail", prob=(0.05, 0.95)),
        "r_hat": convergence.rhat(chains),
    }


def as_variables(arrays: dict[str, np.ndarray], leading: list[str]) -> dict[str, tuple[list[str], np.ndarray]]:
    """As xarray takes them."""
    shapes = {name: array.shape[len(leading) :] for name, array in arrays.items()}
    return {
        stored: ([*leading, *(f"{stored}_dim_{i}" for i in range(len(shape)))], array)
        for stored, shape, array in zip(_variable_names(shapes), shapes.values(), arrays.values(), strict=True)
    }


def _named(names: list[str], group: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A group's variables, under the names that they had before `as_variables`."""
    stored = _variable_names(dict.fromkeys(names, ()))
    return {name: np.asarray(group[variable]) for name, variable in zip(names, stored, strict=True)}


def _variable_names(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The parameters' names, altered only where NetCDF or ArviZ has another use for them."""
    taken = {"chain", "draw", "."}
    names = []
    for name, shape in shapes.items():
        name = name.replace("/", "_")
        while taken & (claims := {name, *(f"{name}_dim_{i}" for i in range(len(shape)))}):
            name += "_"
        taken |= claims
        names.append(name)
    return names
