"""The values of all the terms of one kind."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor, nn

from torchcal.arrays import Modules, as_numpy
from torchcal.errors import InputError
from torchcal.execution import Call, Calls, Setup
from torchcal.linalg import require_memory
from torchcal.linalg.indexing import joined
from torchcal.problem.predictions import Placed
from torchcal.terms.rows import RowCovariance
from torchcal.terms.term import require_symmetric


class Pieces(nn.Module):
    """forward(θ, rows) gives the terms' values, flat and in order. `supports` has each term's or block's points."""

    def __init__(self, kind: str, placed: Sequence[Placed], setup: Setup, rows: Mapping[str, Tensor]) -> None:
        super().__init__()
        terms = [(p, term) for p in placed for term in p.constraint.terms if term.kind == kind]
        terms.sort(key=lambda entry: isinstance(entry[1], RowCovariance))  # the others keep one support each
        self.supports: list[np.ndarray] = []
        products: list[list[Call]] = []
        for p, term in terms:
            points = joined([p.points_of[c] for c in p.support(term)])
            if isinstance(term, RowCovariance):
                grids = [as_numpy(comparison.read("x")) for comparison in p.support(term)]
                products.append([term.blocks(grids, p.context(term))])
                self.supports.extend(points.reshape(len(grids), -1).T)
                continue
            if kind == "matrix":
                require_memory(len(points))
            read = p.context(term).read
            label = f"the term {term} in constraint {p.number}"
            self.supports.append(points)
            products.append([Call(fn, params, points, label, read, kind == "matrix") for fn, params in term.factors()])
        slots = [
            [call or _ones(product[0]) for call, product in zip(slot, products, strict=True)]
            for slot in zip_longest(*products)
        ]
        self.factors: Modules[Calls] = Modules(Calls(slot, setup, rows) for slot in slots or [[]])
        self.varying = sorted({i for calls in self.factors for i in calls.varying})
        self.reads = {name for calls in self.factors for name in calls.reads}

        ends = np.cumsum([np.prod(product[0].shape) for product in products], dtype=int)
        values = np.split(as_numpy(self(setup.probes[:1], {name: row[:1] for name, row in rows.items()})[0]), ends)
        for i, ((_, term), (call, *_), value) in enumerate(zip(terms, products, values, strict=False)):
            if term.constant and i in self.varying:
                raise InputError(f"constant=True is set on {call.label}, which has parameters or reads ym. Remove it.")
            if call.matrix:
                require_symmetric(value.reshape(call.shape), call.label)

    def forward(self, theta: Tensor, rows: Mapping[str, Tensor]) -> Tensor:
        return reduce(torch.mul, [calls(theta, rows) for calls in self.factors])


def _ones(like: Call) -> Call:
    return Call(lambda c: np.ones(like.shape), [], like.points, like.label, like.data, like.matrix)
