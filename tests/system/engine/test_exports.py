"""Images that one real program built or exported, and another engine serves."""

import contextlib
import json
import shutil

import pytest
import yaml
from support import tools
from support.cli_environment import CliEnvironment
from support.engine import remove_test_resources
from support.images import write_image
from support.manifests import LABEL, MANIFEST


@pytest.fixture
def get_engine(request, engine, engine_variables):
    """A function that returns (client, variables, CLI factory) for an engine name. `default` is the caller's."""

    def get_engine_by_name(name):
        if name == "default":
            return (
                engine,
                engine_variables,
                lambda directory: contextlib.closing(CliEnvironment(directory, engine, engine_variables)),
            )
        private_engine = request.getfixturevalue(name)
        return private_engine.client, private_engine.env, private_engine.open_cli

    return get_engine_by_name


@contextlib.contextmanager
def load_base_image(client, cli):
    """Load a test image and yield its tag. On exit, remove all the resources that `cli` created in the engine."""
    base = write_image(cli.directory / "base", f"{cli.name}-base", shape="classic", identity=cli.name)
    base.load(client)
    try:
        yield base.tag
    finally:
        remove_test_resources(client, cli.name)


@pytest.mark.parametrize(
    ("builder", "server"),
    [("docker26", "docker26"), ("docker26", "default"), ("default", "docker26"), ("docker26", "podman")],
)
def test_a_package_built_on_one_store_serves_on_another(get_engine, tmp_path, builder, server):
    (client, variables, _) = get_engine(builder)
    (*_, create_cli) = get_engine(server)
    with create_cli(tmp_path) as cli:
        (cli.cwd / "model").mkdir()
        (cli.cwd / "model/net.py").write_text("LAYERS = 36\n")
        with load_base_image(client, cli) as base:
            recipe = {
                "repo": cli.id,
                "name": cli.name,
                "weights": cli.weights.id,
                "kind": "vllm",
                "arch": "cpu",
                "source": {"base_image": base, "code": ["model"]},
                "serve": {"hardware": "cpu"},
                "verify": ["import model.net"],
            }
            (cli.cwd / "tt-model.yaml").write_text(yaml.safe_dump(recipe))
            staged = cli.run("package", "tt-model.yaml", "--json", env=variables).json["folder"]
            if builder == server:
                cli.run("serve", staged)
                assert "Image" not in cli.run("pull", staged).err
                cli.run("stop")
                cli.run("rm", cli.id)
                assert cli.list_images() == []
        cli.run("pull", staged, "--with-weights")
        assert "Image" not in cli.run("serve", cli.id).err
        assert cli.inspect("/opt/model/model/net.py")["exists"]


@pytest.mark.parametrize("builder", ["default", "docker26"])
def test_layout_exported_by_skopeo_is_pulled_with_the_image_id_of_its_builder(get_engine, tmp_path, builder):
    client, variables, create_cli = get_engine(builder)
    skopeo = tools.install_podman_and_skopeo() / "bin/skopeo"
    with create_cli(tmp_path) as cli, load_base_image(client, cli) as base:
        staged = cli.stage().directory
        built_tag = f"tt-model/{cli.name}:built"
        (cli.cwd / "note").write_text(cli.name)
        (cli.cwd / "Dockerfile").write_text(f"FROM {base}\nCOPY note /note\nLABEL {LABEL}={cli.name}\n")
        cli.run("build", "--network=host", "--tag", built_tag, ".", program="docker")
        image_id = client.api.inspect_image(built_tag)["Id"]
        shutil.rmtree(staged / "image")
        source = ["--src-daemon-host", variables["DOCKER_HOST"], f"docker-daemon:{built_tag}"]
        cli.run("--insecure-policy", "copy", *source, f"oci:{staged / 'image'}:latest", program=skopeo)
        client.api.remove_image(built_tag)

        manifest = json.loads((staged / MANIFEST).read_text())
        tag = f"tt-model/{cli.name}:{image_id[7:19]}"
        manifest["container"]["image"] |= {"tag": tag, "digest": image_id}
        (staged / MANIFEST).write_text(json.dumps(manifest))
        assert "skopeo exported the image" in cli.run("pull", staged, "--with-weights").err
        assert len(cli.list_images()) == 1
        assert cli.list_images() != [tag]  # That digest could not be checked.
        assert "Image" not in cli.run("pull", staged, "--with-weights").err
        assert "Image" not in cli.run("serve", cli.id).err
        assert cli.inspect("/note")["exists"]
