import lightning
import numpy as np
import pytest
import simple
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from simple import Y_ERR, X, Y, normal
from torch import nn

import torchcal as tc


def trainer(steps, *callbacks):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        max_steps=steps, accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet
    )


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False, dtype=torch.float64)
        nn.init.ones_(self.layer.weight)

    def forward(self, x, b):
        return self.layer(x[:, None] - 2.5)[:, 0] + b


def with_network():
    return simple.problem(simple.comparison(model=tc.Model(Slope(), [normal("b", 4, 1)])))


@pytest.mark.parametrize("guide", [None, "full-rank"])
def test_a_network_is_trained_to_the_closed_form(guide):
    design = np.column_stack([X - 2.5, np.ones(4)]) / Y_ERR[:, None]
    precision = design.T @ design + np.diag([0, 1])
    slope, b = np.linalg.solve(precision, design.T @ (Y / Y_ERR) + [0, 4])
    fit = tc.LightningFit(problem := with_network(), guide, lr=0.1)
    trainer(300).fit(fit)
    sd = np.diag(np.linalg.inv(precision)) ** 0.5
    network = problem.constraints[0].comparisons[0].model.fn
    assert network.layer.weight.item() == pytest.approx(slope, abs=0.2 * sd[0])
    if guide is None:
        assert problem.params[0].value.item() == pytest.approx(b, abs=0.01 * sd[1])
        return
    ends = problem.prior.bijection(fit.guide(torch.tensor([[-1.0], [1.0]], dtype=torch.float64))[0])[0].detach()
    np.testing.assert_allclose(ends[:, 0], b + precision[1, 1] ** -0.5 * np.array([-1, 1]), atol=0.3 * sd[1])
    assert fit.posterior(seed=0).converged


def test_a_checkpoint_resumes_exactly_and_loads_without_running_code(tmp_path):
    def fresh():
        model = tc.Model(Slope(), [normal("b", 4, 1)]) * tc.Model(lambda x, c: c, [normal("c", 1, 0.1)])
        return simple.problem(simple.comparison(model=model))

    whole = tc.LightningFit(fresh(), "flow", steps_per_epoch=10)
    trainer(20, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)).fit(whole)
    resumed = tc.LightningFit(fresh(), "flow", steps_per_epoch=10)
    trainer(20).fit(resumed, ckpt_path=tmp_path / "step=10.ckpt")
    loaded = tc.LightningFit.load_from_checkpoint(tmp_path / "step=20.ckpt", problem=fresh(), weights_only=True)
    assert whole.guide.shift.all()
    for other in (resumed, loaded):
        torch.testing.assert_close(other.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_sampling_leaves_a_network_as_it_was():
    problem = with_network()
    tc.sample(problem, "svi", seed=0, ess=500)
    assert all(weights.grad is None for weights in problem.parameters())
    assert problem.constraints[0].comparisons[0].model.fn.layer.weight.item() == 1
