import subprocess
import sys
from pathlib import Path

FIT = """
import sys, simple, torchcal as tc
for space in (None, tc.transforms.log):
    tc.sample(simple.problem(simple.comparison(space=space)), seed=0, ess=200, progress=False)
    assert "torch._dynamo" not in sys.modules, space
"""


def test_a_plain_fit_does_not_pay_for_importing_the_compiler():
    subprocess.run([sys.executable, "-c", FIT], cwd=Path(__file__).parent, check=True, timeout=300)
