"""A density is zero beyond an edge, even one that its declared support does not show."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats
from simple import comparison, problem

import torchcal as tc
from torchcal.inference.targets.of_pyro.subject import PyroSubject
from torchcal.inference.targets.target import Target

Y = torch.tensor([2.2, 3.9, 2.6], dtype=torch.float64)
ONSETS = np.array([1.0, 2.1, 2.3, 3.0, 45.0])


def shifted(base, onset):
    return dist.TransformedDistribution(base, [dist.transforms.AffineTransform(onset, 1.0)])


def either(onset):
    parts = shifted(dist.Gamma(torch.tensor([2.0, 3.0]), 1.0), onset * torch.tensor([1.0, 0.5]))
    return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)


@pytest.mark.parametrize(
    ("site", "density"),
    [
        (lambda t: (shifted(dist.Exponential(1.0), t), Y), lambda y, t: stats.expon.pdf(y, t)),
        (lambda t: (dist.Exponential(1.0), Y - t), lambda y, t: stats.expon.pdf(y, t)),
        (lambda t: (dist.Gamma(2.0, 1.0).expand([3]).to_event(1), Y - t), lambda y, t: stats.gamma.pdf(y, 2, t)),
        (lambda t: (either(t), Y), lambda y, t: (stats.gamma.pdf(y, 2, t) + stats.gamma.pdf(y, 3, t / 2)) / 2),
    ],
)
def test_an_observation_that_a_latent_site_moves_past_an_edge_is_impossible(site, density):
    def model():
        distribution, observed = site(pyro.sample("onset", dist.Normal(0.0, 1.0)))
        pyro.sample("y", distribution, obs=observed)

    state = Target(PyroSubject(model, (), {})).evaluate(torch.tensor(ONSETS)[:, None], gradient=True)
    np.testing.assert_allclose(state.log_likelihood.exp(), density(Y.numpy()[:, None], ONSETS).prod(0), rtol=1e-6)
    assert state.gradient[state.log_likelihood.isfinite()].isfinite().all()


@pytest.mark.parametrize("form", ["plain", "given", "site"])
def test_a_shifted_prior_begins_where_its_base_does(form):
    if form == "site":
        subject = PyroSubject(lambda: pyro.sample("a", shifted(dist.Exponential(1.0), 2.2)), (), {})
        found = Target(subject).evaluate(torch.tensor(ONSETS)[:, None]).log_prior
    else:
        b = tc.Parameter("b", bounds=(2, 3))
        a = tc.Parameter("a", shifted(dist.Exponential(1.0), 2.2))
        if form == "given":
            a = tc.Parameter("a", lambda b: shifted(dist.Exponential(1.0), b), given=[b])
        p = problem(comparison(model=tc.Model(lambda x, a, b: x, [a, b])))
        found = p.log_prior(np.column_stack([ONSETS, np.full(5, 2.2)]))
    np.testing.assert_allclose(found, stats.expon.logpdf(ONSETS, 2.2), rtol=1e-6)
