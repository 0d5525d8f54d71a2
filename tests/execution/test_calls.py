"""A user's callable is taken for what it does, not for the attributes that it happens to have."""

import numpy as np
import pytest
import simple
import torch
from numpy.testing import assert_allclose

import torchcal as tc


class Power(torch.nn.Module):
    identity = "the same in every instance"

    def __init__(self, power):
        super().__init__()
        self.power = power

    def forward(self, at, size):
        return size * (at if isinstance(at, torch.Tensor) else at.x) ** self.power

    def verify(self, theta):
        raise AssertionError("This is the user's own method.")


def test_terms_with_a_common_attribute_each_add_their_own_variance():
    size = simple.normal("size")
    problem = simple.problem(None, *(tc.Term(Power(power), [size], kind="diag") for power in (0.5, 3)))
    assert_allclose(problem.covariance([0, 0, 2]).diagonal(), simple.Y_ERR**2 + 4 * simple.X + 4 * simple.X**6)


def test_a_model_with_a_method_called_verify_is_no_solver():
    assert simple.problem(simple.comparison(model=tc.Model(Power(1), [simple.normal("m")]))).verify([2.0]) == []


def test_a_function_that_fails_on_tensors_and_on_arrays_shows_both_errors():
    with pytest.raises(tc.InputError, match=r"astype.*given tensors.*clamp.*given NumPy"):
        simple.problem(None, tc.Term(lambda c: c.x.astype(np.float32) + c.x.clamp(0), kind="diag"))


def test_a_wrong_order_is_refused_where_two_names_show_it():
    room, tau, tea = (tc.Parameter(name, bounds=(0, 1)) for name in ("room", "tau", "tea"))

    def cooling(t, room, excess, tau):
        return room + excess * torch.exp(-t / tau)

    assert tc.Model(cooling, [room, tea, tau]).params == [room, tea, tau]
    with pytest.raises(tc.InputError, match="passed by position"):
        tc.Model(cooling, [room, tau, tea])
