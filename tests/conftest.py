import pytest
import torch
from hypothesis import HealthCheck, settings

# The tensors here are too small for a second thread to help.
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests/devices runs: cpu, cuda or pretend")


def pytest_configure(config):
    if config.getoption("device") == "pretend":
        import pretend_device

        pretend_device.register()


def pytest_collection_modifyitems(config, items):
    if config.getoption("device") == "cpu":
        items[:] = [item for item in items if not item.get_closest_marker("accelerator")]


@pytest.fixture(scope="session")
def device(request):
    """A device that is not there is an error, never a skip."""
    return torch.empty(0, device=request.config.getoption("device")).device


@pytest.fixture(scope="session")
def pretend(device):
    if device.type != "pretend":
        pytest.skip("make test-devices runs this")
