"""Keeps a scattering calculation tuned to the parameter values that it is asked about."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from torchcal.arrays import as_numpy, as_tensor
from torchcal.errors import InputError
from torchcal.execution import Setup, failure
from torchcal.execution.compiled import Compiled
from torchcal.internals import plain_values
from torchcal.linalg import Select
from torchcal.models import Member, Predictor, inner_solvers
from torchcal.modes import default_dtype, making_constants
from torchcal.parameters import Gather, Layout, Parameter, Prior
from torchcal.reactions.observables.stacking import Part, Shared, Solve, Stack, plan
from torchcal.reactions.observables.systems import Values
from torchcal.reactions.solvers.amplitudes import Observable
from torchcal.reactions.solvers.radial import Grid, SphericalWaves
from torchcal.reactions.solvers.tuning import Tuner

_NEIGHBOURHOOD = 0.03  # the fraction about a direct call's values that its grid also serves, for the calls that follow
_PLAUSIBLE_WIDTHS = 3  # as many as the probes of a prior span
# Now and then a point falls in a deep minimum, where a relative error means little. So a fit's grid passes if this
# share of the points checked is within this many times `rtol`.
_CHECKED_SHARE = 0.9
_CHECKED_MARGIN = 3


@lru_cache(maxsize=4)
def _probes(params: tuple[Parameter, ...]) -> np.ndarray:
    """A model is bound to many grids in a row, always over the same priors."""
    return Prior(Layout(params)).probes()


class Tuned:
    """Observables that meet their tolerance within a box of parameter values."""

    def __init__(self, tuners: Sequence[Tuner], params: list[Parameter], probes: np.ndarray, strict: bool) -> None:
        self.tuners = tuners
        probes = np.array(probes, dtype=float)
        values = Gather(Layout(params), [params])(as_tensor(probes))
        with failure("the potential, or args_from_params,"), default_dtype(torch.float64):
            self.observables, met = zip(*(tuner.tune(values, strict) for tuner in tuners), strict=True)
        covered = probes[as_numpy(torch.stack(met).all(0))] if not strict and params else probes
        self.lower = covered.min(0, initial=np.inf)
        self.upper = covered.max(0, initial=-np.inf)

    def covers(self, theta: np.ndarray) -> np.ndarray:
        return ((theta >= self.lower) & (theta <= self.upper)).all(1)

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        parts = [observable(values) for observable in self.observables]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class ScatteringPredictor(Predictor):
    """Tuned over the parameters' priors. A direct call outside that range gets a grid of its own.

    One that serves a single call is not `over_priors`, and is tuned for that call's values alone. An `objection`
    says why it must not be compared with data.
    """

    def __init__(
        self,
        params: list[Parameter],
        tuners: Sequence[Tuner],
        networks: list[nn.Module],
        over_priors: bool = True,
        objection: str = "",
    ) -> None:
        super().__init__(params)
        self.tuners = tuners
        self.networks = networks
        self.objection = objection
        self.for_priors: Tuned | None = None
        self.for_last_call: Tuned | None = None
        if all(over_priors and p.block is not None for p in params):
            self.for_priors = self.tuned_over(_probes(tuple(params)))

    def tuned_over(self, probes: np.ndarray) -> Tuned:
        """For `probes` of the priors, the first of which is their median."""
        if widths := self.tuners[0].plausible_widths:
            reach = np.abs(probes - probes[0]).max(0)
            shrinkage = np.minimum(1, _PLAUSIBLE_WIDTHS * np.array(widths) / np.maximum(reach, 1e-300))
            probes = probes[0] + (probes - probes[0]) * shrinkage
        return Tuned(self.tuners, self.params, probes, strict=False)

    @property
    def grids(self) -> list[Grid]:
        """For each energy, the step, matching radius and lmax in use."""
        tuned = self.for_priors or self.for_last_call
        return [observable.waves.grid for observable in tuned.observables] if tuned else []

    def rows(self, values: Sequence[Tensor], mapped: bool) -> Tensor:
        tuned = self._tuned_for(values, mapped)
        if (complaints := inner_solvers.complaints_wanted()) is not None:
            complaints += [self.objection] if self.objection else []
            for tuner, observable in zip(tuned.tuners, tuned.observables, strict=True):
                label = f"{tuner.interaction.workspace}, inside another function"
                complaints += _complaints(tuner, observable, values, label)
        return tuned(values)

    def _tuned_for(self, values: Sequence[Tensor], mapped: bool) -> Tuned:
        known = [tuned for tuned in (self.for_priors, self.for_last_call) if tuned]
        # Inside another model the grid must stay put, or a sampler's wild proposals would each be tuned for.
        if known and (mapped or not values):
            return known[0]
        joined = (
            torch.cat([v.reshape(len(v), -1) for v in values], 1) if any(self.shapes) else torch.stack(list(values), 1)
        )
        theta = plain_values(joined).reshape(joined.shape)
        for tuned in known:
            if tuned.covers(theta).all():
                return tuned
        extremes = theta[np.unique([0, *theta.argmin(0), *theta.argmax(0)])]
        probes = np.vstack([extremes, extremes * (1 - _NEIGHBOURHOOD), extremes * (1 + _NEIGHBOURHOOD)])
        with making_constants():
            self.for_last_call = Tuned(self.tuners, self.params, probes, strict=not mapped)
        return self.for_last_call

    def s_matrix(self, *values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """S for j = l + ½ and j = l − ½, without the Coulomb phase, at one parameter point and the first energy."""
        interaction = self.tuners[0].interaction
        if not self.tuners[0].stacks or interaction.spin > 0.5:
            raise InputError("s_matrix is for spins 0 and ½ in a spherical potential. Use model.partial_waves.")
        rows = [as_tensor(value)[None] for value in self.or_held(values)]
        waves = SphericalWaves(interaction, self._tuned_for(rows, mapped=False).observables[0].waves.grid)
        plus, minus = np.split(1 + as_numpy(waves(rows)[0]), [waves.grid.lmax + 1])
        return plus, np.r_[plus[0], minus] if minus.size else plus

    @classmethod
    def stack(cls, members: Sequence[Member], setup: Setup) -> nn.Module:
        return _Solves(members, setup)


class _Solves(Compiled):
    def __init__(self, members: Sequence[Member], setup: Setup) -> None:
        super().__init__()
        self.labels: list[str] = []
        self.tuners: list[Tuner] = []
        self.owners: list[int] = []  # for each observable, which of the gathers gives its values
        observables: list[Observable] = []
        self.gathers = nn.ModuleList()
        places = dict[tuple[int, ...], int]()
        for predictor, _, label in members:
            if predictor.objection:
                raise InputError(predictor.objection)
            tuned = predictor.for_priors
            columns = setup.layout.columns(predictor.params)
            if tuned is None or any(p.prior is None for p in predictor.params):  # a joint prior may set the range
                tuned = predictor.tuned_over(as_numpy(setup.probes)[:, columns])
            if (owner := places.setdefault(tuple(columns), len(places))) == len(self.gathers):
                self.gathers.append(Gather(setup.layout, [predictor.params]))
            observables += tuned.observables
            self.tuners += tuned.tuners
            self.labels += [label] * len(tuned.tuners)
            self.owners += [owner] * len(tuned.tuners)

        self.parts: list[Part] = []
        spherical = []
        for solves in plan(self.tuners, [o.waves.grid for o in observables], self.owners):
            first, *others = (i for solve in solves for i in solve.members)
            if others and self.tuners[first].stacks:
                spherical.append(solves)
                continue
            own = {i: self.tuners[i].build(solves[0].grid) if others else observables[i] for i in (first, *others)}
            self.parts.append(Shared(own, self.owners))
            self.call_count += 1
            self.work_per_row += observables[first].waves.work
        if spherical:
            self.parts.append(self._stack(spherical, setup.probes[:3]))

        built = {i: observable for part in self.parts for i, observable in part.observables.items()}
        self.observables = [built[i] for i in range(len(built))]
        *starts, width = np.cumsum([0, *(part.size for part in self.parts)]).tolist()
        where = {
            i: start + own for part, start in zip(self.parts, starts, strict=True) for i, own in part.columns.items()
        }
        self.restore = Select(np.concatenate([where[i] for i in range(len(where))]), width)
        # A network used as a potential trains, and moves, with the problem.
        self.networks = nn.ModuleList({network: None for m in members for network in m.predictor.networks})

    def _stack(self, families: Sequence[list[Solve]], probes: Tensor) -> Stack:
        with torch.no_grad(), default_dtype(torch.float64):
            stack = Stack(families, self.tuners, self.owners, [Values(gather(probes)) for gather in self.gathers])
        for family, equations in zip(families, stack.equations, strict=True):
            self.call_count += sum(systems.call_count for systems in equations.systems)
            if obstacle := max(systems.obstacle for systems in equations.systems):
                label = self.labels[family[0].members[0]]
                self.fallbacks = [*self.fallbacks, f"the potential of {label} is called for each solve: {obstacle}"]
        self.work_per_row += 10 * stack.radii  # its overhead is large, so it asks for long chunks
        return stack

    def forward(self, theta: Tensor) -> Tensor:
        values = [Values(gather(theta)) for gather in self.gathers]
        parts = [part(values).to(theta).expand(len(theta), -1) for part in self.parts]
        return self.restore(parts[0] if len(parts) == 1 else torch.cat(parts, 1))

    def verify(self, theta: Tensor) -> list[str]:
        values = [gather(theta) for gather in self.gathers]
        solves = zip(self.tuners, self.observables, self.owners, self.labels, strict=True)
        return [
            c
            for tuner, observable, owner, label in solves
            for c in _complaints(tuner, observable, values[owner], label)
        ]


def _complaints(tuner: Tuner, observable: Observable, values: Sequence[Tensor], label: str) -> list[str]:
    error = float(tuner.errors(observable, values).clamp(max=1e30).quantile(_CHECKED_SHARE))
    if error <= _CHECKED_MARGIN * tuner.settings.rtol:
        return []
    return [
        f"The solver for {label} ({observable.waves.grid}) is off by {error:.2g} where the fit ended. "
        "Leave out any lmax, step or matching_radius, or move the priors to where the fit ended."
    ]
