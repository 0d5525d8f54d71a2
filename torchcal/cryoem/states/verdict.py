"""Whether states differ in shape by more than noise."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from torchcal import verdict
from torchcal.cryoem.imaging.fourier import Lattice, Spectra, dot
from torchcal.cryoem.imaging.regression import Regression
from torchcal.cryoem.imaging.stream import Stream
from torchcal.cryoem.latent.coarse import Coarse
from torchcal.cryoem.latent.lowrank import Embedding
from torchcal.seeds import Seed, torch_generator

SHUFFLES = 8  # of each half-set, which makes 64 pairs
NEEDED_SIGMA = 4.5
FLOOR_SIGMA = 3.0
NEEDED_SHELLS = 2
NEEDED_HELD_OUT = 4.0


@dataclass(frozen=True, eq=False, repr=False)
class Verdict(verdict.Verdict):
    """A `tc.Verdict` that also says whether the states differ, compared with the same particles shuffled among them.

    States that do not differ are a finding, so a result can have converged and not be `accepted`.

    Args:
        sigma: By how many sd the between-state variance that the half-sets share exceeds the shuffled one.
        variance_ratio: The between-state variance over the shuffled one, by shell.
        fsc: Between the half-sets' differences.
        floor: Three sd of the shuffled FSC.
        held_out: In sd, the evidence from held-out images of a change in shape that the states follow. None if the
            latent was declared independent of the images, and so needs none.
        angle_sd, shift_sd: The errors of the particles' alignment on each axis, in degrees and Å. With an
            independent latent no motion is fitted beside them, so they include what of a motion looks like them. NaN
            if the images are too poor to tell.
        messages: Whether the search for the latent failed to end.
        notes: What the latent follows, other than shape.
    """

    sigma: float
    variance_ratio: np.ndarray
    fsc: np.ndarray
    floor: np.ndarray
    held_out: float | None = None
    angle_sd: float = 0.0
    shift_sd: float = 0.0
    messages: list[str] = field(default_factory=list, kw_only=True)
    notes: list[str] = field(default_factory=list, kw_only=True)

    @property
    def shells(self) -> int:
        """The number of shells in which `fsc` is above its `floor`."""
        return int((self.fsc > self.floor)[1:].sum())

    @property
    def accepted(self) -> bool:
        """Whether every test finds that the states differ."""
        return self._halves_agree and (self.held_out is None or self.held_out >= NEEDED_HELD_OUT)

    @property
    def _halves_agree(self) -> bool:
        return self.sigma >= NEEDED_SIGMA and self.shells >= NEEDED_SHELLS

    def __bool__(self) -> bool:
        return self.converged and self.accepted

    def __str__(self) -> str:
        return repr(self)

    def __repr__(self) -> str:
        finding = "differ by more than noise" if self.accepted else "cannot be told from the consensus plus noise"
        sentences = [
            f"{'Accepted' if self.accepted else 'Rejected'}: the states {finding}.",
            f"Their variance is {self.sigma:.1f} sd above the permutation null ({NEEDED_SIGMA} needed), and the "
            f"half-set FSC of their differences is above its noise floor in {self.shells} shell(s) "
            f"({NEEDED_SHELLS} needed).",
        ]
        if self.held_out is None:
            sentences.append("The latent was declared independent of the images.")
        else:
            sentences.append(f"The evidence from held-out images is {self.held_out:.1f} sd ({NEEDED_HELD_OUT} needed).")
        if self._halves_agree and not self.accepted:
            sentences.append(
                "A latent that was fitted to these images can sort their noise. "
                "Only a given one that never saw them, such as a time label, may be declared `independent`."
            )
        if np.isfinite(self.angle_sd):
            bound = "up to " if self.held_out is None else ""
            sentences.append(
                f"Alignment errors of {bound}{self.angle_sd:.1f}° and {self.shift_sd:.1f} Å are allowed for."
            )
        return " ".join(sentences)


def plan(stream: Stream, box: int, states: int) -> Regression:
    systems = (1 + SHUFFLES) * states
    return Regression(stream, Lattice(box), systems, held=20 * systems * box**3)


def judge(coarse: Coarse, labels: Tensor, states: int, embedding: Embedding | None, seed: Seed) -> Verdict:
    """`labels` is (particles, bands): the state of each particle, as each band of shells may know it.

    The half-sets of a latent that has seen the images can agree on sorted noise, so it needs an `embedding`.
    """
    deviations = _deviations(coarse, labels, states, seed)
    spectra = Spectra(coarse.residuals.box)
    shells = coarse.last_shell + 1
    by_shell = (torch.view_as_real(deviations[..., spectra.shell == s]).flatten(2) for s in range(shells))
    shared = torch.stack([first.double() @ second.double().T for first, second in by_shell], -1)
    power = torch.stack([spectra.sums(dot(half, half).sum(1))[:, :shells] for half in deviations]).clamp(min=1e-100)
    fsc = shared / (power[0, :, None] * power[1]).sqrt()
    # Each shell in units of its own noise, or the many voxels of the last would drown the first.
    score = (fsc * spectra.counts[:shells].sqrt())[..., 1:].sum(-1)
    null = score[1:, 1:]
    nuisances = coarse.nuisances if embedding is None else embedding.nuisances
    return Verdict(
        sigma=float((score[0, 0] - null.mean()) / null.std().clamp(min=1e-100)),
        variance_ratio=(power[:, 0].mean(0) / power[:, 1:].mean((0, 1))).numpy(),
        fsc=fsc[0, 0].numpy(),
        floor=FLOOR_SIGMA * fsc[1:, 1:].square().mean((0, 1)).sqrt().numpy(),
        held_out=None if embedding is None else min(embedding.joint_evidence, _agreement(labels[:, -1], embedding)),
        angle_sd=nuisances.angle_sd,
        shift_sd=nuisances.shift_sd,
    )


def _deviations(coarse: Coarse, labels: Tensor, states: int, seed: Seed) -> Tensor:
    """(2, 1 + SHUFFLES, states, voxels...): how each state's shape differs from its half-set's, over the noise."""
    residuals = coarse.rigid_model.cleaned(coarse.estimate)
    regression = plan(residuals, residuals.box, states)
    generator = torch_generator(seed)
    lattice = regression.lattice
    source = torch.arange(len(labels), dtype=torch.int32).repeat(1 + SHUFFLES, 1)
    for half in (0, 1):
        rows = torch.tensor(np.flatnonzero(residuals.half == half), dtype=torch.int32)
        for shuffle in source[1:]:
            shuffle[rows] = rows[torch.randperm(len(rows), generator=generator)]

    def tables(rows: Tensor, systems: slice) -> tuple[Tensor, Tensor]:
        member = labels[source[:, rows].T].mT[..., None] == torch.arange(states)
        return (member.flatten(2)[:, :, systems, None].double(),) * 2

    solutions = regression.solve(tables, lattice.bands(labels.shape[1]))
    deviations = torch.empty(2, 1 + SHUFFLES, states, *lattice.shape, dtype=torch.complex64)
    for shuffle in range(1 + SHUFFLES):
        parts = [next(solutions) for _ in range(states)]
        average = torch.stack([torch.cat(part.values) for part in parts], 1)
        weight = torch.stack([torch.stack(part.weights) for part in parts], 1)
        pooled = (weight * average).sum(1, keepdim=True) / weight.sum(1, keepdim=True).clamp(min=1e-30)
        deviations[:, shuffle] = coarse.shape_of((average - pooled) * weight.sqrt())
    return deviations


def _agreement(labels: Tensor, embedding: Embedding) -> float:
    """In sd: whether the states differ along the components that held-out images confirm, by analysis of variance."""
    z = embedding.by_band[:, -1, embedding.confirmed(1)].double()
    orthonormal = torch.linalg.qr(z - z.mean(0)).Q
    _, state, counts = labels.unique(return_inverse=True, return_counts=True)
    if not (freedom := (len(counts) - 1) * z.shape[1]):
        return 0.0
    sums = z.new_zeros(len(counts), z.shape[1]).index_add_(0, state, orthonormal)
    chi_square = len(z) * float((sums.square() / counts[:, None]).sum())
    # The cube root of a χ² is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    return ((chi_square / freedom) ** (1 / 3) - 1 + variance) / variance**0.5
