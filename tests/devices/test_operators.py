import kernels
import pytest
import torch

from torchcal.ops import backend

pytestmark = [
    pytest.mark.parametrize("name", kernels.BUILDERS),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["single", "double"]),
]


def evaluate(fn, inputs):
    """The values, and any gradients, on the CPU."""
    results = kernels.outputs(fn(*inputs))
    if leaves := [x for x in inputs if x.requires_grad]:
        results += torch.autograd.grad(results[0], leaves, kernels.cotangent(results[0]))
    assert {result.device for result in results} == {inputs[0].device}
    return [result.detach().cpu() for result in results]


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 2000 * torch.finfo(ours.dtype).eps * float(theirs.abs().max())
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=0, atol=tolerance)


def test_a_kernel_matches_its_twin(name, dtype, device, monkeypatch):
    on_cpu, launched, run = kernels.case(name, dtype), [], backend.run
    native, twin, inputs, flops = on_cpu.to(device)
    native(*inputs)  # its trial launches too
    monkeypatch.setattr(backend, "run", lambda *arguments: launched.append(run(*arguments)))
    found = evaluate(native, inputs)
    assert len(launched) == len(flops), "the twin stood in for the kernel"
    assert_agree(found, evaluate(twin, inputs))
    assert_agree(found, evaluate(twin, on_cpu.inputs))


def test_a_kernel_runs_on_the_current_stream(name, dtype, device):
    streams, case = torch.get_device_module(device), kernels.case(name, dtype)
    expected, side = evaluate(case.twin, case.inputs), streams.Stream()
    with streams.stream(side):
        # Loading a kernel waits for every stream, so that is done first, on other numbers.
        evaluate(case.native, kernels.case(name, dtype, seed=1).to(device).inputs)
    if device.type == "cuda":
        torch.cuda._sleep(2 * 10**9)  # a kernel sent to the default stream would now finish too late
    with streams.stream(side):
        found = evaluate(case.native, case.to(device).inputs)
    streams.synchronize()
    assert_agree(found, expected)
