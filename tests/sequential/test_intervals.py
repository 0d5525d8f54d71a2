import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchcal.sequential.expressions import apply, as_expr, substitute, variable
from torchcal.sequential.intervals import Bounds, bounds

T = variable("t")
UNARY = [
    *(lambda x, op=op: apply(op, x) for op in ("neg", "abs", "sin", "cos", "tanh")),
    lambda x: apply("exp", x / 50),
    lambda x: apply("log", 1 + x * x),
    lambda x: apply("sqrt", abs(x)),
    lambda x: 1 / (0.1 + x * x),
    lambda x: (x / 4) ** 10,
    lambda x: (1 + abs(x)) ** -1.5,
]
FUNCTIONS = st.recursive(
    st.sampled_from([T, T - 1, 3 * T, as_expr(0.7)]),
    lambda parts: (
        st.builds(lambda f, x: f(x), st.sampled_from(UNARY), parts)
        | st.builds(apply, st.sampled_from(["add", "sub", "mul", "min", "max"]), parts, parts)
    ),
    max_leaves=5,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(FUNCTIONS, st.floats(-3, 3), st.floats(0, 4))
def test_bounds_hold_every_value_in_their_range(f, start, length):
    low, high = (x.value for x in bounds([f], {T: Bounds(as_expr(start), as_expr(start + length))}).get(f, (f, f)))
    values = np.array([substitute([f], {T: as_expr(t)})[0].value for t in np.linspace(start, start + length, 15)])
    slack = 1e-12 * (1 + np.abs(values))
    assert ((low <= values + slack) & (values - slack <= high)).all()
