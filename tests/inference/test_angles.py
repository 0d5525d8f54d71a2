"""Angles whose posterior lies across the cut in their circle."""

import re

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats
from simple import normal, problem

import torchcal as tc

DIRECTIONS = np.array([2.8, 0.5, -3.1, 3.0])  # each is measured with a concentration of 40
TURN = np.linspace(-np.pi, np.pi, 20_001)


def as_pyro_model():
    def model():
        with pyro.plate("angles", len(DIRECTIONS)):
            angle = pyro.sample("angle", dist.VonMises(0.0, 0.5))
            pyro.sample("seen", dist.VonMises(angle, 40.0), obs=torch.tensor(DIRECTIONS))

    return model


def seen_as_a_unit_vector(angle):
    model = tc.Model(lambda x, angle: torch.cat([angle.cos(), angle.sin()]), [angle])
    y = np.r_[np.cos(DIRECTIONS), np.sin(DIRECTIONS)]
    return problem(tc.Comparison(tc.Dataset(np.arange(8), y, 40**-0.5), model))


def as_problem():
    return seen_as_a_unit_vector(tc.Parameter("angle", stats.vonmises(0.5), shape=4))


def as_hierarchy():
    mode = normal("mode", 0, 1e-6)
    return seen_as_a_unit_vector(tc.Parameter("angle", lambda mode: dist.VonMises(mode, 0.5), given=[mode], shape=4))


@pytest.mark.parametrize("method", ["hmc", "tempered"])
@pytest.mark.parametrize("build", [as_pyro_model, as_problem, as_hierarchy])
def test_each_side_of_the_cut_has_its_mass(build, method):
    posterior = tc.sample(build(), method, seed=0)
    assert posterior.converged
    assert not any("bound" in note for note in posterior.notes)
    weights = special.softmax(0.5 * np.cos(TURN) + 40 * np.cos(TURN - DIRECTIONS[:, None]), 1)
    exact = weights[:, TURN < 0].sum(1)
    assert (np.abs((posterior["angle"] < 0).mean(0) - exact) < 4.5 * np.sqrt(exact * (1 - exact) / 2000)).all()


def test_many_angles_go_to_trajectories_and_are_summarised_on_the_circle():
    posterior = tc.sample(as_pyro_model(), seed=0)
    assert posterior.method == "hmc"
    mean, sd = map(float, re.search(r"angle\[3\] is (\S+) \+- (\d\.\d+)", posterior.summary()).groups())
    resultant = 0.5 + 40 * np.exp(1j * DIRECTIONS[3])  # a product of von Mises densities is another
    assert mean == pytest.approx(np.angle(resultant), abs=4.5 * sd / 4000**0.5)
    assert sd == pytest.approx(abs(resultant) ** -0.5, abs=0.015)
