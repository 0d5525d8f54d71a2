"""What one run of a Pyro model shows of its sites, and the refusal of those that cannot be sampled."""

import torch
from torch import Tensor

from torchcal.errors import InputError
from torchcal.inference.targets.of_pyro.running import Runner, Site, is_computed, is_discrete
from torchcal.inference.targets.of_pyro.scoring import masks
from torchcal.parameters.centring import Centring
from torchcal.parameters.placement import Placement
from torchcal.parameters.supports import CIRCULAR, converted, edges, innermost, plain_support, tensors_in


class Survey:
    """Runs the model near the middle of its prior. The values require a gradient, to show what depends on them."""

    def __init__(self, runner: Runner) -> None:
        self.placements: dict[str, Placement] = {}
        self.discrete: list[str] = []
        self.ndim = 0
        with torch.enable_grad():
            self.sites = runner(self._choose)
        if not self.placements:
            raise InputError("The model has no continuous latent site to sample.")
        self.detached = {name: converted(self.sites[name]["fn"], Tensor.detach) for name in self.placements}
        self.computed = [name for name, site in self.sites.items() if is_computed(site)]
        known = {*self.placements, *self.discrete, *self.computed}
        # A factor has no data.
        self.observed = [name for name, site in self.sites.items() if name not in known and site["value"].numel()]
        # For the missing observations that a mask hides, since their NaN would still reach the gradient.
        self.stand_ins: dict[str, tuple[Tensor, Tensor]] = {}  # which values are valid, and one that is
        for name in self.observed:
            self._check_observations(name, self.sites[name])
        depths = [max(len(s["fn"].batch_shape), s["value"].ndim - s["fn"].event_dim) for s in self.sites.values()]
        self.first_free_dimension = -1 - max(depths)

    def data(self) -> list[Site]:
        """The observed sites whose values depend on no latent one."""
        return [self.sites[name] for name in self.observed if not self.sites[name]["value"].requires_grad]

    def _choose(self, site: Site) -> Tensor | None:
        name = site["name"]
        if is_discrete(site):
            _require_enumerable(site)
            self.discrete.append(name)
            return None
        placement = self.placements[name] = Placement(site["fn"], self.ndim, f"The site {name!r}")
        self.ndim += placement.size
        like = next(tensors_in(site["fn"]), torch.zeros(())).new_zeros((), dtype=torch.float64)
        z = like.new_full((1,), 0.1).requires_grad_().expand(self.ndim)
        return placement.place(site["fn"], z, Centring(*[like.expand(self.ndim)] * 2))[0]

    def _check_observations(self, name: str, site: Site) -> None:
        value = site["value"]
        _refuse_crossed_shapes(site)
        if value.requires_grad:  # it is computed from latent sites
            return
        is_used = torch.ones_like(value, dtype=torch.bool)
        for mask in masks(site):
            is_used = is_used & mask
        if (is_used & value.isnan()).any():
            raise InputError(f"The observations of {name!r} have a NaN. Leave those out, or hide them by a mask.")
        try:
            support = plain_support(site["fn"])
        except NotImplementedError:
            return
        if support.event_dim or any(tensor.requires_grad for tensor in tensors_in(support)):
            return
        inner = innermost(site["fn"])
        is_valid = ~value.isnan() if isinstance(inner, CIRCULAR) else support.check(value)  # any turn will do
        if (is_bad := is_used & ~is_valid).any():
            raise InputError(
                f"The observations of {name!r} include {value.expand(is_bad.shape)[is_bad][0]:g}, which is outside "
                f"the support of {type(inner).__name__}, {support}."
            )
        if not is_valid.all():
            lower = torch.as_tensor(edges(support)[0]).max().nan_to_num(neginf=0)
            valid = value.expand(is_valid.shape)[is_valid]
            self.stand_ins[name] = (is_valid, valid[0] if len(valid) else lower.to(value))


def _refuse_crossed_shapes(site: Site) -> None:
    """A column against a row would silently score every observation against every prediction."""
    own = site["value"].shape[: site["value"].ndim - site["fn"].event_dim]
    batch = site["fn"].batch_shape
    whole = torch.broadcast_shapes(own, batch)
    plates = {frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}
    is_repeated = [whole[d] > 1 and (d < -len(own) or own[d] == 1) for d in range(-len(whole), 0)]
    is_undeclared = [whole[d] > 1 and d not in plates for d in range(-len(whole), 0)]
    if own.numel() > 1 and any(is_repeated) and any(is_undeclared):
        raise InputError(
            f"The observations of {site['name']!r} have the batch shape {tuple(own)}, and their distribution "
            f"{tuple(batch)}, so each would be scored {whole.numel() // own.numel()} times. Give both one shape, as "
            "by squeeze(-1). If this is meant, declare each dimension by a plate."
        )


def _require_enumerable(site: Site) -> None:
    distribution = site["fn"]
    if not distribution.has_enumerate_support:
        has_event = distribution.event_shape != innermost(distribution).event_shape
        raise InputError(
            f"The latent site {site['name']!r} is discrete ({type(innermost(distribution)).__name__}), and Pyro cannot "
            "enumerate it. "
            + ("Use a plate in place of to_event." if has_event else "Give it a finite range, as a Categorical.")
            + " If it is data, its obs= was None: pass them in args= or kwargs=."
        )
    plates = {frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}
    shape = distribution.batch_shape
    if any(shape[d] > 1 and d not in plates for d in range(-len(shape), 0)):
        raise InputError(f"The discrete site {site['name']!r} has the batch shape {tuple(shape)}. Put it in a plate.")
