"""The disk space that removing an image frees, on each kind of engine."""

import pytest
from support.engine_proxy import run_engine_proxy
from support.images import write_image
from support.pulls import MB, generate_random_bytes

from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine
from ttmodel.engine.layers import sum_top_layer_sizes
from ttmodel.settings import Settings


def load_sibling_images(cli):
    """Load two images that share a large layer, and yield their tags. Each adds a small layer and two empty ones."""
    shared = {"/shared": generate_random_bytes(MB, cli.name)}
    for name in "ab":
        layers = [shared, {"/own": generate_random_bytes(50_000, name)}, {"/empty": b""}, {"/void": b""}]
        image = write_image(cli.directory / name, cli.name, shape="classic", layers=layers, identity=cli.name)
        image.load(cli.engine)
        yield image.tag


def test_only_unshared_layers_count_and_no_other_image_is_inspected(cli):
    first, second = load_sibling_images(cli)
    with run_engine_proxy(cli) as proxy:
        engine = ContainerEngine(Settings({"DOCKER_HOST": proxy.url}))
        assert 50_000 <= images.remove_image(engine, first) < MB / 2
    image_requests = {
        request for request in proxy.requests if "/images/" in request and not request.endswith("images/json")
    }
    assert all(first in request for request in image_requests)

    engine = ContainerEngine(Settings(cli.env))
    cli.engine.api.tag(second, f"tt-model/{cli.name}", "another")
    stopped_container = cli.engine.containers.create(second, ["http-server"])
    assert (images.remove_image(engine, second), second in cli.list_images()) == (None, True)
    stopped_container.remove()
    assert images.remove_image(engine, f"tt-model/{cli.name}:another") == 0
    assert images.remove_image(engine, second) >= MB + 50_000


def test_other_engines_keep_an_image_in_use_and_count_no_shared_layer(private_engine_cli):
    first, second = load_sibling_images(private_engine_cli)
    engine = ContainerEngine(Settings(private_engine_cli.env))
    stopped_container = private_engine_cli.engine.containers.create(first, ["http-server"])
    assert images.remove_image(engine, first) is None
    stopped_container.remove()
    assert images.remove_image(engine, first) < MB / 2 < images.remove_image(engine, second)


@pytest.mark.parametrize(
    ("empty_steps", "expected_size"),
    [(["ENV A=b", "RUN true"], 5), (["/bin/sh -c #(nop)  USER 1", "/bin/sh -c true"], 5), (["?", "?"], 0)],
)
def test_empty_layer_does_not_shift_the_count_into_the_base_image(empty_steps, expected_size):
    steps = [("COPY code", 5), *((command, 0) for command in empty_steps), ("/bin/sh -c #(nop) ADD file", 900)]
    history = [{"CreatedBy": command, "Size": size} for command, size in steps]
    assert [sum_top_layer_sizes(history, 3, count) for count in (1, 2)] == [expected_size, 5]
