"""The result of sampling."""

from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from math import prod
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np

from torchcal.inference.convergence import diagnostic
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


@dataclass(eq=False, repr=False)
class Posterior(Draws, Judged, Savable):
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
        names = self.names
        shape = self.shapes.get(name, ())
        if (first := element_names(name, shape)[0]) not in names:
            raise KeyError(f"{name!r} is not one of the parameters {list(self.shapes)}")
        start = names.index(first)
        return self.samples[:, start : start + int(np.prod(shape))].reshape(-1, *shape).copy()

    def _label(self, param: Parameter) -> str:
        if param not in self.labels and param.is_auto_named and f"{param.name}_2" in self.shapes:
            raise KeyError(f"Several parameters had the name {param.name!r}. Ask for one of {list(self.shapes)}.")
        return self.labels.get(param, param.name)

    @cached_property
    def statistics(self) -> dict[str, np.ndarray]:
        """The columns of the summary, each with one entry for each of `names`."""
        low, median, high = np.quantile(self.samples, [0.025, 0.5, 0.975], axis=0)
        return {
            "mean": self.samples.mean(0),
            "sd": self.samples.std(0, ddof=1),
            "2.5%": low,
            "50%": median,
            "97.5%": high,
            "mcse": diagnostic("mcse", self.chains),
            "ess_bulk": diagnostic("ess", self.chains),
            "ess_tail": diagnostic("ess", self.chains, method="tail", prob=(0.05, 0.95)),
            "r_hat": diagnostic("rhat", self.chains),
        }

    @property
    def ess(self) -> float:
        """The smallest bulk effective sample size."""
        return float(self.statistics["ess_bulk"].min())

    def summary(self) -> str:
        """The verdict, and a table with each parameter to the precision that its width warrants."""
        rows = [["", *self.statistics]]
        for name, (*values, mcse, bulk, tail, rhat) in zip(
            self.names, zip(*self.statistics.values(), strict=True), strict=True
        ):
            with np.errstate(all="ignore"):
                digits = [int(np.clip(np.nan_to_num(np.log10(abs(v) / values[1])) + 4, 3, 15)) for v in values]
            shown = (f"{value:.{n}g}" for value, n in zip(values, digits, strict=True))
            rows.append([name, *shown, f"{mcse:.2g}", f"{bulk:.0f}", f"{tail:.0f}", f"{rhat:.3f}"])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        table = ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
        lines = [
            f"{'Converged' if self.converged else 'NOT CONVERGED'}: {self.method}, seed {self.seed}, "
            f"{len(self.chains)} chains of {self.chains.shape[1]} draws, "
            f"{self.diverging.sum()} divergent, {self.evaluations} evaluations",
            *self.messages,
            *(f"Note: {note}" for note in self.notes),
        ]
        if self.log_z is not None:
            lines.append(f"log Z = {self.log_z:.3f} +- {self.log_z_err:.3f}")
        return "\n".join([*lines, "", *table])

    def __repr__(self) -> str:
        return self.summary()

    def _groups(self) -> "dict[str, xr.Dataset]":
        import xarray as xr

        count, length = self.diverging.shape
        coords = {"chain": np.arange(count), "draw": np.arange(length)}
        columns = np.split(self.chains, np.cumsum([prod(shape) for shape in self.shapes.values()])[:-1], axis=-1)
        variables = {
            stored: (
                ["chain", "draw", *(f"{stored}_dim_{i}" for i in range(len(shape)))],
                values.reshape(count, length, *shape),
            )
            for values, shape, stored in zip(columns, self.shapes.values(), _variable_names(self.shapes), strict=True)
        }
        attrs = {"inference_library": "torchcal", "inference_library_version": version("torchcal")}
        stats = xr.Dataset({"diverging": (["chain", "draw"], self.diverging)}, coords)
        return {"posterior": xr.Dataset(variables, coords, attrs), "sample_stats": stats}

    def to_datatree(self) -> "xr.DataTree":
        """An xarray DataTree in ArviZ's layout, with the groups `posterior` and `sample_stats`."""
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
        return {"parameters": parameters, **{name: getattr(self, name) for name in _RECORDED}, **self._groups()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parameters = record["parameters"]
        diverging = record["sample_stats"]["diverging"]
        columns = [record["posterior"][p["variable"]].reshape(*diverging.shape, -1) for p in parameters]
        shapes = {p["name"]: tuple(p["shape"]) for p in parameters}
        return cls(np.concatenate(columns, -1), shapes, diverging, **{name: record[name] for name in _RECORDED})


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
