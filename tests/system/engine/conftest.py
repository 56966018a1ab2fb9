import pytest
from support import private_engines


@pytest.fixture(scope="session")
def docker26():
    with private_engines.run_containerd_docker() as engine:
        yield engine


@pytest.fixture(scope="session")
def podman():
    with private_engines.run_podman() as engine:
        yield engine


@pytest.fixture(params=["docker26", "podman"])
def private_engine_cli(request, tmp_path):
    """A CLI environment on each private engine."""
    with request.getfixturevalue(request.param).open_cli(tmp_path) as cli:
        yield cli
