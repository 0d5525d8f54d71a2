"""The density of a Pyro model.

Its prior is that of the continuous latent sites. Everything else is its likelihood: observations, factors, and the
discrete sites, which are summed out. Each method here runs the model for one point, and is mapped over rows.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce

import numpy as np
import torch
from pyro.distributions import ImproperUniform
from torch import Tensor
from torch.distributions import biject_to

from torchcal.arrays import as_numpy
from torchcal.errors import InputError, brief
from torchcal.execution import watching_for_black_boxes
from torchcal.inference.targets.of_pyro import reporting
from torchcal.inference.targets.of_pyro.enumeration import summed_out
from torchcal.inference.targets.of_pyro.running import Runner, Site, is_discrete, isolated
from torchcal.inference.targets.of_pyro.scoring import log_prob, masks, total
from torchcal.inference.targets.of_pyro.survey import Survey
from torchcal.inference.targets.subject import Angles, Reported, Subject
from torchcal.memory import entries_per_chunk
from torchcal.parameters.centring import Centring, Frames
from torchcal.parameters.supports import innermost
from torchcal.rows import loop_advice, over_rows, overwrites_its_past, randomly, require_whole_gradient
from torchcal.seeds import Seed, seeded


class PyroSubject(Subject):
    overhead = 3e-3

    def __init__(self, model: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.runner = Runner(model, args, kwargs)
        with _naming_the_model(self.runner), seeded(0):
            self.survey = Survey(self.runner)
        self.placements = self.survey.placements
        placements = self.placements.values()
        sites = self.survey.sites
        self.shapes = {name: tuple(placement.shape) for name, placement in self.placements.items()}
        self.ndim = self.survey.ndim
        self.like = sites[next(iter(self.placements))]["value"].detach().new_zeros(())
        self.bounds = np.concatenate([np.column_stack([p.lower, p.upper]) for p in placements])
        self.centrable = np.concatenate([np.full(p.size, p.is_centrable) for p in placements])
        turns = np.flatnonzero(np.concatenate([np.full(p.size, p.is_circular) for p in placements]))
        self.angles = Angles(turns, np.zeros(len(turns)))
        self.joint_columns = np.empty(0, dtype=np.int64)
        self.notes: list[str] = []
        if set(sites) == {*self.placements, *self.survey.discrete, *self.survey.computed}:
            last = [*self.placements][-1]
            self.notes.append(f"No site is observed, so this is the prior. If {last!r} has data, pass them.")
        self.shaped = np.concatenate([np.full(p.shape.numel(), not p.is_interval) for p in placements])
        self.circular = np.concatenate([np.full(p.shape.numel(), p.is_circular) for p in placements])
        if self.runner.params:
            self.notes.append(f"The pyro.param sites {list(self.runner.params)[:8]} are held at their values.")

        self.padded: set[str] = set()  # latent sites whose masked elements nothing uses
        self.summed: set[str] = set()  # sites that depend on a discrete one
        points = torch.randn(3, self.ndim, generator=torch.Generator().manual_seed(0), dtype=torch.float64) / 3
        with _naming_the_model(self.runner), seeded(0):
            self._probe(points.to(self.like))
        self.can_draw = all(self._is_plain_prior(name) for name in self.placements)

    def _is_plain_prior(self, name: str) -> bool:
        site = self.survey.sites[name]
        is_weighted = (
            isinstance(site["scale"], Tensor) or site["scale"] != 1 or (masks(site) and name not in self.padded)
        )
        return not (is_weighted or name in self.summed or isinstance(innermost(site["fn"]), ImproperUniform))

    def _probe(self, z: Tensor) -> None:
        """Finds the rung on which the model runs, and that it is a density at all."""
        centring = Centring.none(self.ndim, self.like)
        try:
            sites, _ = self._run(z[0], centring)
            scores = self._scores(sites)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if not self.survey.discrete or isinstance(error, InputError):
                raise
            raise InputError(
                f"The discrete sites {self.survey.discrete[:8]} cannot be summed out: with all their values at once "
                f"the model fails with {brief(error)}. Write it so that it broadcasts, as for Pyro's parallel "
                "enumeration: index with them, and do not branch on them."
            ) from error
        self.summed = {name for name, score in scores.items() if score.ndim >= -self.survey.first_free_dimension}
        self.work = self.ndim + sum(max(scores[name].numel(), site["value"].numel()) for name, site in sites.items())
        self.chunk_rows = max(1, entries_per_chunk(self.like.device) // int(2 * self.work))

        with watching_for_black_boxes() as black_boxes, torch.enable_grad():
            self._log_densities(z[0].clone().requires_grad_(), centring)
        self.differentiable = not black_boxes
        one_by_one = torch.stack([self._log_densities(point, centring) for point in z]).detach()
        again = self._log_densities(z[0], centring).detach()
        if self.differentiable and not torch.allclose(one_by_one[0], again, rtol=1e-9, equal_nan=True):
            raise InputError(
                "The model gave another density when run again at the same point. Draw every random number by "
                "pyro.sample, put networks in eval() mode, and change no array outside the model."
            )
        try:
            try:
                self.log_densities(z, centring)
            except RuntimeError:  # perhaps it fills an array, as Pyro's own OrderedLogistic does
                self.runner.fills_arrays = True
            batch = torch.stack(self.log_densities(z, centring), 1)
            if self.differentiable and not torch.allclose(batch, one_by_one[:, :2], rtol=1e-6, equal_nan=True):
                raise ValueError("in a batch it gives another density")
            if self.differentiable and overwrites_its_past(
                lambda rows: torch.add(*self.log_densities(rows, centring)), z
            ):
                raise ValueError("it writes over values that its gradient needs")
        except Exception as error:
            self.is_looped = True
            self.runner.fills_arrays = False
            self.notes.append(loop_advice("the model", error))
        if self.is_looped and self.differentiable:
            require_whole_gradient(
                lambda rows: torch.add(*self.log_densities(rows, centring)),
                z,
                torch.ones_like(z[0]),
                self.coordinate_names(),
                "the model",
            )
        if self.differentiable:
            self.padded = {name for name in self.placements if masks(sites[name]) and self._is_padding(name, z)}

    def _is_padding(self, name: str, z: Tensor) -> bool:
        """Masked elements have no prior, so if nothing else uses them they would wander for ever. They keep theirs."""
        placement = self.placements[name]
        is_kept = torch.ones(placement.shape, dtype=torch.bool, device=z.device)
        for mask in masks(self.survey.sites[name]):
            is_kept = is_kept & mask
        centring = Centring.none(self.ndim, self.like)
        first, second = (self.constrain(rows, centring) for rows in (z[:2], z[1:]))
        columns = self._values(torch.arange(first.shape[1], device=z.device))[name][~is_kept]
        mixed = first.index_copy(1, columns, second[:, columns])
        levels = [torch.stack([self._total(self._replay(row)) for row in rows]) for rows in (first, mixed)]
        return torch.equal(*levels)

    # One point.

    def _sites(self, value_at: Callable[[Site], Tensor]) -> dict[str, Site]:
        def choose(site: Site) -> Tensor | None:
            name = site["name"]
            if name in self.survey.discrete and is_discrete(site):
                site["infer"]["enumerate"] = "parallel"
                return None
            if name not in self.placements:
                raise _changing_sites([name])
            return value_at(site)

        sites = self.runner(choose, self.survey.first_free_dimension if self.survey.discrete else None)
        if missing := [name for name in self.placements if name not in sites]:
            raise _changing_sites(missing)
        return sites

    def _run(self, z: Tensor, centring: Centring) -> tuple[dict[str, Site], Tensor]:
        """The sites, and the log Jacobian."""
        log_jacobians = []

        def value_at(site: Site) -> Tensor:
            placement = self.placements[site["name"]]
            value, log_jacobian = placement.place(self._frame_of(site), z, centring)
            log_jacobians.append(log_jacobian)
            return value

        return self._sites(value_at), torch.stack(log_jacobians).sum()

    def _frame_of(self, site: Site) -> torch.distributions.Distribution:
        """The distribution by which a site is placed. That cannot depend on an enumerated value."""
        is_enumerated = site["fn"].batch_shape + site["fn"].event_shape != self.placements[site["name"]].shape
        return self.survey.detached[site["name"]] if is_enumerated else site["fn"]

    def _values(self, theta: Tensor) -> dict[str, Tensor]:
        parts = theta.split([placement.shape.numel() for placement in self.placements.values()])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def _replay(self, theta: Tensor) -> dict[str, Site]:
        values = self._values(theta)
        return self._sites(lambda site: values[site["name"]].clone())

    def _scores(self, sites: dict[str, Site], whole: bool = True) -> dict[str, Tensor]:
        """Each site's log probability. Unless `whole`, only its sum where no discrete site needs more."""
        scores = {}
        with isolated():
            for name, site in sites.items():
                if name in self.survey.stand_ins:
                    is_valid, stand_in = self.survey.stand_ins[name]
                    site = {**site, "value": torch.where(is_valid, site["value"], stand_in)}
                score = log_prob if whole or name in self.summed else total
                scores[name] = score(site, masked=name not in self.padded).to(self.like)
        return scores

    def _total(self, sites: dict[str, Site]) -> Tensor:
        return torch.add(*self._prior_and_likelihood(sites))

    def _prior_and_likelihood(self, sites: dict[str, Site]) -> tuple[Tensor, Tensor]:
        scores = self._scores(sites, whole=False)
        coupled = {name: scores.pop(name) for name in sites if name in self.summed}
        prior = [score for name, score in scores.items() if name in self.placements]
        likelihood = [score for name, score in scores.items() if name not in self.placements]
        if coupled:
            likelihood.append(summed_out(sites, coupled))
        return reduce(torch.add, prior or [self.like]), reduce(torch.add, likelihood or [self.like])

    def _log_densities(self, z: Tensor, centring: Centring) -> Tensor:
        """The log prior with its Jacobian, the log likelihood, and that Jacobian."""
        sites, log_jacobian = self._run(z, centring)
        log_prior, log_likelihood = self._prior_and_likelihood(sites)
        return torch.stack([log_prior + log_jacobian, log_likelihood, log_jacobian])

    def _theta(self, z: Tensor, centring: Centring) -> Tensor:
        sites, _ = self._run(z, centring)
        return torch.cat([sites[name]["value"].flatten() for name in self.placements])

    def _frames(self, sites: dict[str, Site]) -> Tensor:
        with isolated():
            parts = [p.frames(self._frame_of(sites[name]), sites[name]["value"]) for name, p in self.placements.items()]
        return torch.cat(parts, 1)

    def _drawn(self, *independent: Tensor) -> Tensor:
        """The frames of a draw from the prior, given those of the sites that depend on no other."""
        values = iter(independent)

        def value_at(site: Site) -> Tensor:
            return site["fn"].sample() if self.placements[site["name"]].is_dependent else next(values)

        return self._frames(self._sites(value_at))

    # Rows.

    def _mapped(self, fn: Callable[[Tensor], Tensor], rows: Tensor, *shape: int) -> Tensor:
        return torch.cat([over_rows(fn, [chunk], shape, self.is_looped) for chunk in rows.split(self.chunk_rows)])

    def coordinate_names(self) -> list[str]:
        return [name for name, placement in self.placements.items() for _ in range(placement.size)]

    def log_densities(self, z: Tensor, centring: Centring, jacobian: bool = True) -> tuple[Tensor, Tensor]:
        log_prior, log_likelihood, log_jacobian = self._mapped(partial(self._log_densities, centring=centring), z, 3).mT
        return log_prior if jacobian else log_prior - log_jacobian, log_likelihood

    def constrain(self, z: Tensor, centring: Centring) -> Tensor:
        return self._mapped(partial(self._theta, centring=centring), z, len(self.names))

    def frames(self, theta: Tensor) -> Frames:
        return Frames(*self._mapped(lambda row: self._frames(self._replay(row)), theta, 3, self.ndim).unbind(1))

    def draw(self, n: int, seed: Seed, centring: Centring) -> Tensor:
        roots = [self.survey.detached[name] for name, p in self.placements.items() if not p.is_dependent]
        with seeded(seed):
            with isolated():
                independent = [root.sample((n,)).to(self.like) for root in roots]
            rows = [self.like.expand(n), *independent]
            frames = randomly(lambda _, *values: self._drawn(*values), rows, self.chunk_rows, self.is_looped)
        return centring.standardised(Frames(*frames.unbind(1))).nan_to_num(0, 0, 0)

    def program(self) -> tuple[Callable[..., object], Sequence[object], Mapping[str, object]]:
        return self.runner.model, self.runner.args, self.runner.kwargs

    def from_unconstrained(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From the form that Pyro's own kernels take as a start."""
        sites = self._sites(lambda site: biject_to(site["fn"].support)(values[site["name"]].to(self.like)))
        return {name: sites[name]["value"] for name in self.placements}

    def guesses(self, noise: Tensor) -> Tensor:
        """Ever nearer the middle, since under a vague prior little else is finite."""
        return noise * torch.logspace(0, -4, len(noise)).to(noise)[:, None]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.names).encode())
        for site in self.survey.data():
            digest.update(site["name"].encode() + as_numpy(site["value"]).tobytes())
        return digest.hexdigest()

    def why_undefined(self, theta: Tensor) -> str:
        for row in theta:
            for name, score in self._scores(self._replay(row)).items():
                if score.isnan().any() or (name not in self.summed and score.isinf().any()):
                    return (
                        f"There the log probability of the site {name!r} is {score.sum():g}: an argument of its "
                        "distribution is invalid, or a matrix is not positive definite, or a value is outside its "
                        "support. Mend the model, or give the latent sites priors that end at that edge."
                    )
        return "There the model raises a LinAlgError, or no value of its discrete sites is possible."

    def pointwise_log_likelihood(self, theta: Tensor) -> dict[str, Tensor]:
        """For each site of data, (rows, points). A point is one event of its distribution, unless a mask hides it."""
        sites = self._replay(theta[0])
        found = {}
        for name in (site["name"] for site in self.survey.data()):
            if name in self.summed:
                raise InputError(
                    f"The data of {name!r} depend on a discrete site, so no point has a density of its own."
                )
            if (torch.as_tensor(sites[name]["scale"]) != 1).any():
                raise InputError(f"The site {name!r} is scaled, so its log probabilities are not those of its points.")

            def scores(row: Tensor, name: str = name) -> Tensor:
                return self._scores(self._replay(row))[name].flatten()

            values = self._mapped(scores, theta, len(scores(theta[0])))
            found[name] = values[:, (values != 0).any(0)]
        return found

    def reported(self, theta: Tensor, seed: Seed) -> Reported:
        with seeded(seed):
            return reporting.Reporter(self.runner, self.survey, self._values, self.chunk_rows, self.is_looped)(theta)


def _changing_sites(names: list[str]) -> InputError:
    return InputError(f"The model has the latent sites {names} at some points and not at others. They must not change.")


@contextmanager
def _naming_the_model(runner: Runner) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = "Its arguments go in args= and kwargs=."
        if any(isinstance(value, np.ndarray) for value in (*runner.args, *runner.kwargs.values())):
            advice = "Some of its arguments are NumPy arrays, which torch's operators refuse. Pass torch.tensor(x)."
        if "Expected all tensors" in str(error):
            advice = "It runs on the device of its arguments. Move any tensor that it closes over there too."
        raise InputError(f"The Pyro model failed with {type(error).__name__}: {error}\n{advice}") from error
