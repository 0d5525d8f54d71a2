"""The unit in which samplers give an accelerator its work: a leapfrog step, a move of particles, a step of SVI."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

from torch import Tensor

from torchcal.execution.graphs import Carry, Changed, Output, Replayer, Step
from torchcal.inference.targets.ledger import Ledger
from torchcal.inference.targets.state import State
from torchcal.parameters.centring import Centring


class Account(NamedTuple):
    """The tensors of a ledger, which a step carries since a graph would not see them change."""

    centring: Centring
    failures: Tensor
    last_failure: Tensor


class Accountable(Protocol):
    """What a step asks of each target that it evaluates."""

    def runs_ahead(self, rows: int) -> bool: ...

    def way(self) -> Hashable: ...

    def account(self) -> Account: ...

    def on_account(self, account: Account) -> AbstractContextManager[tuple[Ledger, list[State]]]: ...

    def book(self, account: Account, evaluations: int, witnesses: list[State]) -> None: ...


class Density(ABC):
    """What samplers move rows under: one target, or several side by side."""

    replayer: Replayer

    @abstractmethod
    def __call__(self, z: Tensor, beta: Tensor | float = 1.0, gradient: bool = True) -> State: ...

    @abstractmethod
    def accountable(self) -> Sequence[Accountable]:
        """The targets that a call evaluates, each once."""

    def run(
        self,
        step: Step[Carry, Output],
        carry: Carry,
        *given: object,
        rows: int,
        times: int = 1,
        changed: Changed = list,
    ) -> tuple[Carry, Output]:
        """Repeats `carry, output = step(self, carry, *given)`, which evaluates so many `rows`.

        On an accelerator the host does not wait for it. See `execution.graphs` for what that asks of a step.
        """
        targets = self.accountable()
        if not all(target.runs_ahead(times * rows) for target in targets):
            for _ in range(times):
                carry, output = step(self, carry, *given)
            return carry, output

        def with_accounts(carried: tuple[Carry, list[Account]], *given: object) -> tuple[tuple, tuple]:
            carry, accounts = carried
            with ExitStack() as stack:
                books = [stack.enter_context(t.on_account(a)) for t, a in zip(targets, accounts, strict=True)]
                carry, output = step(self, carry, *given)
                accounts = [target.account() for target in targets]
            return (carry, accounts), (output, [(ledger.evaluations, seen) for ledger, seen in books])

        name = step, *(target.way() for target in targets)
        carried = carry, [target.account() for target in targets]
        (carry, accounts), (output, spent) = self.replayer(name, with_accounts, times, carried, given, changed)
        for target, account, (evaluations, witnesses) in zip(targets, accounts, spent, strict=True):
            target.book(account, times * evaluations, witnesses)
        return carry, output
