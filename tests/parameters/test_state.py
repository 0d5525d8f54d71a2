"""A parameter's held value and its prior mean what they say."""

import pytest
import simple
from scipy import stats

import torchcal as tc


def problem_of(*params):
    return simple.problem(simple.comparison(model=tc.Model(lambda x, *values: x * sum(values), params)))


def test_values_load_by_name_whatever_the_order_and_the_priors():
    source = problem_of(simple.normal("a", value=3.0), tc.Parameter("b.c", stats.lognorm(1), value=0.25))
    b, a = tc.Parameter("b.c", bounds=(-1, 1)), simple.normal("a", 7, 50)
    problem_of(b, a).load_state_dict(source.state_dict())
    assert (a.value.item(), b.value.item()) == pytest.approx((3, 0.25))


def test_another_name_or_a_value_out_of_bounds_is_refused():
    state = problem_of(simple.normal("a", value=3.0)).state_dict()
    with pytest.raises(RuntimeError, match="Missing key"):
        problem_of(simple.normal("other")).load_state_dict(state)
    with pytest.raises(tc.InputError, match="'a' is outside its bounds"):
        problem_of(tc.Parameter("a", bounds=(0, 1))).load_state_dict(state)


def test_names_that_a_module_already_has_are_kept_apart():
    source = [simple.normal("train", value=1.0), simple.normal("train_", value=2.0)]
    target = [simple.normal("train"), simple.normal("train_")]
    problem_of(*target).load_state_dict(problem_of(*source).state_dict())
    assert [p.value.item() for p in target] == pytest.approx([1, 2])


@pytest.mark.parametrize(("name", "value"), [("prior", stats.norm(9, 1)), ("bounds", (0, 1)), ("shape", (2,))])
def test_what_a_problem_has_compiled_cannot_be_assigned(name, value):
    with pytest.raises(tc.InputError, match=f"The {name} of 'a' cannot be changed"):
        setattr(simple.normal("a"), name, value)
