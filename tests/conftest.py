import os
import secrets
import signal

import docker
import pytest
from support.cli_environment import CliEnvironment
from support.engine import get_engine_env, remove_test_resources
from support.forked import ForkingCliEnvironment
from support.hub import Hub
from support.images import write_image

# A shell starts background jobs with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Under nohup the same is true of SIGHUP. A handler is not inherited, so this one leaves the tests themselves running.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)
# huggingface_hub passes this timeout to epoll, which overflows above 24 days. It reads the variable at its import.
if "HF_HUB_ETAG_TIMEOUT" in os.environ:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 86_400))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark each test with its tier, and start with the system tests, which take the longest."""
    system_directory = config.rootpath / "tests/system"
    for item in items:
        if item.path.is_relative_to(system_directory):
            item.add_marker("system")
        elif "engine" in item.fixturenames:
            item.add_marker("integration")
        else:
            item.add_marker("unit")
    items.sort(key=lambda item: (item.path.name != "test_starter.py", not item.get_closest_marker("system")))


@pytest.fixture(scope="session")
def engine_variables():
    return get_engine_env()


@pytest.fixture(scope="session")
def engine(engine_variables):
    """A `docker.DockerClient`. A missing engine is a failure, never a skip."""
    try:
        client = docker.from_env(environment=engine_variables)
        client.ping()
    except (docker.errors.DockerException, OSError) as error:
        address = engine_variables["DOCKER_HOST"]
        pytest.fail(f"No Docker engine responds at {address}; scripts/test starts one.\n{error}", pytrace=False)
    yield client
    client.close()


@pytest.fixture(scope="session")
def base_image(engine, tmp_path_factory):
    """The tag of a loaded tiny image, which keeps the layers that all test images share in the engine."""
    name = f"base-{secrets.token_hex(5)}"
    image = write_image(tmp_path_factory.mktemp("base"), name, shape="classic")
    image.load(engine)
    yield image.tag
    remove_test_resources(engine, name)


@pytest.fixture
def hub(tmp_path):
    """An empty Hub, for tests that need no engine. Each CLI environment has a separate one."""
    with Hub(tmp_path / "blobs") as hub:
        yield hub


@pytest.fixture
def cli(tmp_path, engine, engine_variables, base_image):
    cli = CliEnvironment(tmp_path, engine, engine_variables)
    yield cli
    cli.close()


@pytest.fixture
def forking_cli(tmp_path, engine, engine_variables, base_image):
    """A CLI environment whose commands run as forks, which start sooner."""
    cli = ForkingCliEnvironment(tmp_path, engine, engine_variables)
    yield cli
    cli.close()
