"""Each private name of a dependency still does what we use it for."""

import math

import gpytorch
import pyro
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from torchcal import internals


def test_the_allocator_can_be_told_that_a_capture_is_over():
    assert callable(torch.cuda.memory._cuda_endAllocateToPool)


def test_mapped_values_are_told_from_plain_ones_and_can_be_read():
    constant, seen = torch.ones(2), {}

    def look(x):
        with internals.outside_transforms():
            seen["outside"] = internals.is_transforming()
        seen.update(
            inside=internals.is_transforming(), x=internals.is_mapped(1, x), other=internals.is_mapped(constant)
        )
        seen["values"] = sorted(internals.plain_values(x).ravel())
        return x

    torch.vmap(look)(torch.arange(3.0))
    assert seen == {"outside": False, "inside": True, "x": True, "other": False, "values": [0, 1, 2]}
    assert not internals.is_transforming()


def test_vmap_is_told_from_other_transforms():
    seen = [internals.is_only_mapping()]

    def look(x):
        seen.append(internals.is_only_mapping())
        return x

    torch.vmap(look)(torch.ones(2))
    torch.vmap(torch.func.grad(look))(torch.ones(2))
    assert seen == [True, True, False]


def test_torch_exports_its_parallel_loop():
    assert internals.parallel_for_address()


def test_validation_can_be_read_and_stopped():
    assert internals.validates_by_default()
    normal = Normal(0.0, 1.0)
    with pytest.raises(ValueError):
        normal.log_prob(torch.tensor(math.nan))
    internals.stop_validating(normal)
    assert normal.log_prob(torch.tensor(math.nan)).isnan()


def test_a_shallow_copy_shares_its_parts_and_replaces_them_alone():
    original = nn.Sequential(nn.ReLU())
    original.register_buffer("table", torch.zeros(1))
    twin = internals.shallow_copy(original)
    assert twin.table is original.table and twin[0] is original[0]
    twin.table, twin[0] = torch.ones(1), nn.Tanh()
    assert original.table.item() == 0 and isinstance(original[0], nn.ReLU)


def test_a_module_is_told_of_a_move_through_its_parent():
    class Watcher(internals.Movable):
        moves = 0

        def moved(self):
            self.moves += 1

    assert nn.Sequential(Watcher()).double()[0].moves == 1


def test_float64_buffers_keep_their_precision_and_follow_the_device():
    module = internals.Float64Buffers()
    module.register_buffer("table", torch.zeros(1, dtype=torch.float64))
    module.weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
    module.to("meta", torch.float32)
    assert (module.table.dtype, module.table.device.type, module.weight.dtype) == (torch.float64, "meta", torch.float32)


def test_a_transformed_gpytorch_prior_is_recognised():
    assert internals.has_transform(gpytorch.priors.NormalPrior(0.0, 1.0, transform=torch.log))
    assert not internals.has_transform(gpytorch.priors.NormalPrior(0.0, 1.0))


def test_a_mode_sees_operators_unless_it_is_left():
    class Listing(internals.OperatorMode):
        def handle(self, operator, args, kwargs):
            seen.append(operator)
            return operator(*args, **kwargs)

    seen, x = [], torch.ones(2)
    with Listing():
        torch.nn.functional.silu(x)
        with internals.outside_modes():
            x.exp()
    assert seen == [torch.ops.aten.silu.default]
    assert internals.argument_names(seen[0]) == ["self"]
    torch.testing.assert_close(internals.decomposition(seen[0])(x), x.sigmoid())


def test_writes_operators_and_the_jit_are_seen_for_what_they_are():
    tensor = torch.zeros(2)
    before = internals.times_written(tensor)
    tensor[:1].add_(1)
    assert internals.times_written(tensor) == before + 1
    assert internals.is_operator(torch.ops.aten.add) and internals.is_operator(torch.ops.aten.add.Tensor)
    assert not internals.is_operator(torch.add)
    seen = []

    def traced(x):
        with internals.outside_jit():
            seen.append(torch.jit.is_tracing())
        seen.append(torch.jit.is_tracing())
        return x + 1

    torch.jit.trace(traced, tensor, check_trace=False)
    assert seen == [False, True]


def test_pyros_masks_and_enumerated_dimensions_can_be_read():
    assert internals.mask_of(pyro.distributions.Normal(0.0, 1.0).mask(False)) is False
    with pyro.poutine.trace() as tracer, pyro.poutine.enum(first_available_dim=-3):
        pyro.sample("k", pyro.distributions.Bernoulli(0.5), infer={"enumerate": "parallel"})
    assert list(internals.enumerated_dimensions(tracer.trace.nodes["k"])) == [-3]
