"""One solve that uses every part of the interpreter: tables, doses, watched switches, both methods and the tape."""

import host_threads
import numpy as np
import pytest
import torch
from odes import of_vector, unknowns

import torchcal as tc
from torchcal.devices import Pace, going_at
from torchcal.ops import backend, machine
from torchcal.sequential.assembly import Tables, assemble
from torchcal.sequential.expressions import as_expr, read
from torchcal.sequential.program import Block, Stream, Write


def rhs(t, y, k, level):
    flow = torch.exp(k) * (y[0] - y[1])
    drive = tc.interpolate(t, [0, 1, 3], [0, 2, 1]) * torch.sin(t) ** 2
    return drive - flow, flow - torch.where(y[1] > level, 0.2, 0.3) * y[1]


MODEL = tc.ODEModel(rhs, [1.0, 0.0], unknowns(2), rtol=1e-4, output=1, doses=tc.Dose(2.5, 0, 1.0))
THETA = torch.tensor(np.random.default_rng(0).uniform([-2, 0.5], [12, 1.5], (70, 2)))


def solved(theta):
    theta = theta.clone().requires_grad_()
    y = of_vector(MODEL, [0.5, 2.0, 4.0])(theta)
    return torch.cat([y.detach(), *torch.autograd.grad(y.sum(), theta)], 1)


def test_a_row_depends_on_neither_the_other_rows_nor_the_threads(two_threads):
    together = solved(THETA)
    assert together.isfinite().all()
    for rows in (slice(0, 1), slice(5, 8), slice(9, 22), slice(30, 70)):
        assert torch.equal(solved(THETA[rows]), together[rows])
    with two_threads():
        assert torch.equal(solved(THETA), together)


@pytest.mark.parametrize("size", [16, 32])
def test_narrower_vectors_agree(size):
    expected = solved(THETA)
    try:
        backend._cpu.limit_vector_bytes(size)
        torch.testing.assert_close(solved(THETA), expected, rtol=1e-3, atol=1e-4)  # rounding may change a step
    finally:
        backend._cpu.limit_vector_bytes(64)


def test_the_cuda_source_on_host_threads(tmp_path, monkeypatch):
    """The scratch is small, so that threads take several rows each and the first tapes are too short.

    A host that may not wait has two tries. Tapes too short for both cost the gradient, and never the value.
    """
    expected = solved(THETA)
    host_threads.use(host_threads.build("machine/cuda.cu", tmp_path), monkeypatch)
    monkeypatch.setattr(machine, "needs_scratch", lambda device: True)
    monkeypatch.setattr(machine, "_SCRATCH_NUMBERS", 200_000)
    monkeypatch.setattr(machine, "_SECOND_SCRATCH_NUMBERS", 200_000)
    monkeypatch.setattr(machine, "_FIRST_TAPE_LENGTH", 1)
    with going_at(Pace.AHEAD):
        values, gradients = solved(THETA[:9]).split([3, 2], 1)
    torch.testing.assert_close(values, expected[:9, :3], rtol=1e-3, atol=1e-4)
    assert gradients.isnan().all()

    monkeypatch.setattr(machine, "_FIRST_TAPE_LENGTH", 256)
    with going_at(Pace.AHEAD):
        torch.testing.assert_close(solved(THETA[:9]), expected[:9], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(solved(THETA), expected, rtol=1e-3, atol=1e-4)


def test_places_outside_a_stream_are_not_touched():
    writes = [Write(Stream.RESULT, as_expr(place), read(Stream.FIXED, place - 1)) for place in (-1, 0, 1, 2, 3, 1e300)]
    memory = torch.zeros(3, 3, dtype=torch.float64)
    code = assemble([Block({}, writes)], Tables())
    machine.run(code, {Stream.FIXED: torch.full((1, 1), 7.0, dtype=torch.float64)}, {Stream.RESULT: memory[1:2]})
    np.testing.assert_array_equal(memory, [[0, 0, 0], [np.nan, 7, np.nan], [0, 0, 0]])


def test_the_operations_are_listed_as_in_the_header():
    header = (host_threads.SOURCES / "machine/interpreter.h").read_text()
    listed = header.partition("enum class Operation : int32_t {")[2].partition("}")[0]
    assert tuple(listed.replace(",", " ").split()) == machine.OPERATIONS
