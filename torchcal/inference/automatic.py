"""`method="auto"`: one sampler begins, and hands over to the other if that promises better. `strategy` decides."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcal.arrays import as_tensor
from torchcal.inference import strategy
from torchcal.inference.checkpoint import Checkpoint, Sequel
from torchcal.inference.convergence import Run
from torchcal.inference.edges import leaning
from torchcal.inference.evidence import with_evidence
from torchcal.inference.runner import Runner
from torchcal.inference.targets.ledger import Ledger
from torchcal.inference.targets.target import GradientError
from torchcal.seeds import torch_generator

_STARTS = 32  # of each kind, for the chains that take over
_KNOWN_POINTS = 2048  # from all chains, and as many again from the oddest
_ODD_SHARE = 1 / 8  # of the chains


class Automatic:
    def __init__(self, runner: Runner, seed: int, store: Checkpoint) -> None:
        self.runner = runner
        self.target = runner.target
        self.seed = seed
        self.store = store
        self.given_start = runner.target.init

    def __call__(self) -> tuple[str, Run]:
        """The method whose run stands, and that run."""
        method, reason = strategy.first_choice(self.target)
        if self.store.resumed and (stored := self.store.stored["settings"]["method"]) not in (method, "nuts"):
            method = stored
            reason = "the checkpoint's run began with it"
        return self._tempered_first() if method == "tempered" else self._hamiltonian_first(reason)

    def _hamiltonian_first(self, reason: str) -> tuple[str, Run]:
        target = self.target
        try:
            run = self.runner.run("hmc", self.seed, self.store)
        except GradientError as error:
            if not strategy.can_temper(target):
                raise
            return "tempered", self._tempered_instead(str(error))

        if not strategy.found_several_modes(run):
            run = with_evidence(run, target, self.seed) if target.subject.can_draw else run
        elif strategy.can_temper(target) and self._can_go_on():
            second = self._second_try('The chains of "hmc" fell in separate modes.', run)
            if second is not None:
                return "tempered", second
        remedy = ' It gave no log Z that can be trusted. For that, use method="tempered".' if run.log_z is None else ""
        self._note(f'The method is "hmc", since {reason}.{remedy}')
        return "hmc", run

    def _tempered_first(self) -> tuple[str, Run]:
        target = self.target
        if self.store.resumed:
            can_hand_over = self.store.stored["settings"].get("can_hand_over", False)
        else:
            can_hand_over = strategy.can_hand_over(target)
        rough = latest = self.runner.run("tempered", self.seed, self.store, can_hand_over)

        if self._can_go_on() and strategy.is_merely_slow(rough, target, self.runner.ess) and not self._is_cut(rough):
            ledger = target.ledger
            run = self._hamiltonian_after(rough)
            if run is not None and not target.ledger.overdrawn and strategy.confirms(rough, run, self.runner.ess):
                target.ledger.notes = ledger.notes
                self._note('The chains of "tempered" mixed slowly, so "hmc" went on from its draws.')
                return "hmc", with_evidence(run, target, self.seed)
            target.ledger = replace(ledger, evaluations=target.evaluations)
            self._note('"hmc" went on from these draws, and did no better.')
            latest = run or rough

        if can_hand_over and rough.unreached and self._can_go_on():
            return "tempered", self._second_try('"hmc" could not finish what the first draws began.', latest) or rough
        return "tempered", rough

    def _can_go_on(self) -> bool:
        return not self.runner.is_late and strategy.has_room(self.target)

    def _is_cut(self, run: Run) -> bool:
        """Whether the posterior leans on failures of the density, which no sampler can mend."""
        theta = self._whole(run.theta.reshape(-1, run.theta.shape[2]))
        return bool(leaning(self.target, theta, 1.0, self.target.evaluations, np.random.default_rng(self.seed)))

    def _hamiltonian_after(self, rough: Run) -> Run | None:
        """Every other chain starts afresh, since particles that lag along a ridge can lose a whole mode."""
        target = self.target
        target.ledger = replace(target.ledger)
        target.witnesses = None
        target.init = None
        starts = self._some(rough.theta, _STARTS)
        if not target.has_gradient(starts):
            return None
        if target.subject.can_draw:
            fresh = target.distinct_starts(_STARTS, torch_generator(self.seed, starts.device))
            starts = torch.stack([starts, fresh], 1).flatten(0, 1)
        target.init = starts
        try:
            return self.runner.run("hmc", self.seed, Sequel(self.store, target.evaluations))
        except GradientError:
            return None

    def _second_try(self, reason: str, earlier: Run) -> Run | None:
        """By tempering, which is shown what the `earlier` chains found. None if it ends before it has real draws."""
        target = self.target
        ledger = target.ledger
        budget = target.budget
        run = self._tempered_instead(reason, earlier)
        if not target.ledger.overdrawn:
            return run
        target.ledger = replace(ledger, evaluations=ledger.evaluations + target.evaluations)
        target.budget = budget
        return None

    def _tempered_instead(self, reason: str, earlier: Run | None = None) -> Run:
        target = self.target
        target.ledger = Ledger(abandoned=target.ledger.total)  # with no centring, as the given start has
        target.init = self.given_start
        target.ladder.forget()
        self.store.begin_again()
        known = None
        if earlier is not None:
            known = torch.cat([self._some(theta, _KNOWN_POINTS) for theta in (earlier.theta, _oddest(earlier.theta))])
        run = self.runner.run("tempered", self.seed, self.store, known=known)
        self._note(f'{reason} So the method is "tempered".')
        return run

    def _some(self, chains: np.ndarray, count: int) -> Tensor:
        """The z of some of these draws."""
        theta = chains.reshape(-1, chains.shape[2])
        return self.target.z(self._whole(theta[np.random.default_rng(self.seed).integers(len(theta), size=count)]))

    def _whole(self, theta: np.ndarray) -> Tensor:
        return self.target.whole(as_tensor(theta, self.target.like))

    def _note(self, note: str) -> None:
        self.target.ledger.notes = [note, *self.target.ledger.notes]


def _oddest(chains: np.ndarray) -> np.ndarray:
    """Those whose mean in some column is farthest from the others'. A mode that few chains found is among them."""
    means = chains.mean(1)
    distance = np.abs(means - np.median(means, 0)) / np.maximum(np.median(chains.std(1), 0), 1e-300)
    return chains[np.argsort(-distance.max(1))[: int(np.ceil(_ODD_SHARE * len(chains)))]]
