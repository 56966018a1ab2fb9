"""Pulls on Docker's containerd store and on Podman."""

import hashlib

import pytest
from support.images import SHAPES
from support.layers import Layer, make_layer
from support.proxies import run_failing_engine
from support.pulls import MB, flip_byte, generate_random_bytes, get_blob_path, get_list_row, pull_package, serve_offline


def list_tags(cli):
    return [tag.removeprefix("localhost/").removeprefix("docker.io/") for tag in cli.list_images()]


def list_image_ids(cli):
    return {image["Id"] for image in cli.engine.api.images()}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_layout_pulls_once_serves_and_is_removed(private_engine_cli, shape):
    initial_ids = list_image_ids(private_engine_cli)
    package = private_engine_cli.publish(shape=shape)
    pull_package(private_engine_cli)
    assert list_tags(private_engine_cli) == [package.image.tag]
    assert "Image" not in pull_package(private_engine_cli).err
    assert "Image" not in private_engine_cli.run("serve", private_engine_cli.id).err
    assert private_engine_cli.inspect("/etc/identity")["exists"]
    private_engine_cli.run("stop")
    private_engine_cli.run("verify", private_engine_cli.id)
    assert private_engine_cli.run("rm", private_engine_cli.id, "--json").json["freed_bytes"]["images"] > MB
    assert list_image_ids(private_engine_cli) == initial_ids


def test_an_update_sends_no_layer_that_the_engine_has(private_engine_cli):
    first = private_engine_cli.publish()
    pull_package(private_engine_cli)
    second = private_engine_cli.publish(version=2)
    with run_failing_engine(private_engine_cli.env["DOCKER_HOST"]) as proxy:
        pull_package(private_engine_cli, env={"DOCKER_HOST": proxy.url})
    assert 0 < proxy.loaded < MB / 10
    assert list_tags(private_engine_cli) == sorted([first.image.tag, second.image.tag])
    assert serve_offline(private_engine_cli)[0] == 2
    private_engine_cli.run("rollback", private_engine_cli.id)
    assert serve_offline(private_engine_cli)[0] == 1


def test_update_with_differently_compressed_layers_loads_a_complete_image(private_engine_cli):
    first = private_engine_cli.publish(shape="classic")
    pull_package(private_engine_cli)
    second = private_engine_cli.publish(version=2)
    pull_package(private_engine_cli)
    private_engine_cli.engine.api.remove_image(first.image.tag)
    assert list_tags(private_engine_cli) == [second.image.tag]
    assert sum(map(len, private_engine_cli.engine.api.get_image(second.image.tag))) > MB
    assert serve_offline(private_engine_cli)[0] == 2


def test_pruned_image_is_restored_from_the_store(private_engine_cli):
    package = private_engine_cli.publish()
    pull_package(private_engine_cli)
    private_engine_cli.engine.api.remove_image(package.image.tag)
    assert list_tags(private_engine_cli) == []
    assert serve_offline(private_engine_cli) == (1, 1)
    assert list_tags(private_engine_cli) == [package.image.tag]


def test_corrupt_stored_layer_is_never_tagged_and_pull_repairs_it(private_engine_cli):
    package = private_engine_cli.publish(layers=[{"/big": generate_random_bytes(MB, private_engine_cli.name)}])
    pull_package(private_engine_cli)
    private_engine_cli.engine.api.remove_image(package.image.tag)
    flip_byte(get_blob_path(private_engine_cli, package.image.layers[-2]))
    private_engine_cli.hub.stop()
    private_engine_cli.run_expecting_failure("serve", private_engine_cli.id)
    assert list_tags(private_engine_cli) == private_engine_cli.list_containers() == []
    private_engine_cli.hub.start()
    pull_package(private_engine_cli)
    private_engine_cli.run("serve", private_engine_cli.id)
    assert (
        private_engine_cli.inspect("/big")["sha256"]
        == hashlib.sha256(generate_random_bytes(MB, private_engine_cli.name)).hexdigest()
    )


def test_layer_that_does_not_match_the_config_leaves_no_image(private_engine_cli, tmp_path):
    initial_ids = list_image_ids(private_engine_cli)
    declared_layer, actual_layer = (
        make_layer(tmp_path / "layers", {"/file": private_engine_cli.name + text}) for text in "ab"
    )
    private_engine_cli.publish(layers=[Layer(declared_layer.tar, actual_layer.gzip)])
    for _ in range(2):
        assert "could not load the image" in private_engine_cli.run_expecting_failure("pull", private_engine_cli.id).err
        assert list_image_ids(private_engine_cli) == initial_ids
    assert get_list_row(private_engine_cli)["state"] == "partial"
