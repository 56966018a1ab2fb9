"""The estimate of the disk space that removing images frees, on each kind of engine."""

import pytest
from support.images import write_image
from support.pulls import MB, generate_random_bytes

from ttmodel.engine import images
from ttmodel.engine.client import ContainerEngine
from ttmodel.settings import Settings


def estimate_and_remove_images(cli):
    """Return the estimated and actual freed sizes for two images that share a layer. The second has two tags."""
    tags = []
    for name in "ab":
        layers = [{"/shared": generate_random_bytes(MB, cli.name)}, {"/own": generate_random_bytes(50_000, name)}]
        image = write_image(cli.directory / name, cli.name, shape="classic", layers=layers, identity=cli.name)
        image.load(cli.engine)
        tags.append(image.tag)
    engine = ContainerEngine(Settings(cli.env))
    alias = f"tt-model/{cli.name}:another"
    images.set_tag(engine, tags[1], alias)
    tags.append(alias)
    first_size, second_size, alias_size = images.measure_images(engine, [(tag, ()) for tag in tags], full_count=3)
    min_size = 0 if engine.info.name == "podman" else 50_000  # Podman reports no history for an image without dates.
    assert first_size > MB > second_size >= min_size
    assert alias_size == 0
    estimator = images.ImageRemovalEstimator(engine)
    return [estimator.remove(tag) for tag in tags], [images.remove_image(engine, tag) for tag in tags]


def test_shared_layer_is_freed_with_the_last_tag_of_the_last_image(cli):
    estimated, actual = estimate_and_remove_images(cli)
    assert estimated == actual
    assert actual[1] == 0 < actual[0] < MB < actual[2]


def test_other_engines_free_the_estimated_size(private_engine_cli):
    estimated, actual = estimate_and_remove_images(private_engine_cli)
    assert estimated == pytest.approx(actual, rel=0.02)
