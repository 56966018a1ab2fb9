"""Distribution of a built package to another machine, and its compatibility with other tools."""

import json
import re

import pytest
from support import tools
from support.authors import Author
from support.manifests import MANIFEST, make_serve_fields
from support.registry import Registry


@pytest.fixture
def author(cli, base_image):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    author = Author(cli, base_image)
    author.recipe["serve"] |= {"env": {"LEVEL": 3}, "capabilities": {"tool_parser": "hermes"}}
    author.package()
    return author


def read_published_files(cli, repo):
    return {path: blob.file.read_bytes() for path, blob in cli.hub.ensure_repo(repo).list_files().items()}


def assert_upstream_compatible(manifest):
    """Upstream's reader requires these keys, and rejects unknown ones in `serve`, profiles and capabilities."""
    container = manifest["container"]
    assert manifest["schema_version"] == "5.1"
    assert re.fullmatch("[a-z0-9][a-z0-9._-]*", manifest["name"])
    assert {"tt_metal_version", "arch"} <= set(manifest)
    assert {"tt_kernel_version", "created_at"} <= set(manifest["producer"])
    assert manifest["weights"]["repo_id"]
    assert container["serve_profiles"]
    assert container["image"]["tag"] == f"tt-model/{manifest['name']}:{container['image']['digest'][7:19]}"
    assert set(container["serve"]) <= set(make_serve_fields())
    for settings in (container["serve"], *container["serve_profiles"]):
        assert set(settings) <= {*make_serve_fields(), "name", "description"}
        assert set(settings.get("capabilities") or ()) <= {"tool_parser", "reasoning_parser"}
        assert all(isinstance(value, str) for value in settings.get("env", {}).values())


def test_built_package_is_served_after_push_to_the_hub_and_a_registry(cli, author):
    with Registry(cli.directory / "registry", "password") as registry:
        cli.env["DOCKER_CONFIG"] = str(registry.write_docker_config())
        for target in (cli.id, f"oci://{registry.host}/{cli.id}:v1"):
            cli.run("push", author.staged, "--repo", target)
            cli.engine.api.remove_image(*cli.list_images())
            cli.create_home()
            cli.run("pull", target, "--with-weights")
            cli.run("serve")
            assert cli.inspect("/opt/model/model/net.py")["exists"]
            cli.run("stop")
    files = read_published_files(cli, cli.id)
    assert_upstream_compatible(json.loads(files[MANIFEST]))
    assert files["code/model/net.py"] == author.code.read_bytes()


def test_skopeo_and_docker_load_read_published_and_mirrored_images(cli, author):
    skopeo = tools.install_podman_and_skopeo() / "bin/skopeo"
    mirror = f"mirror/{cli.name}"
    cli.run("push", author.staged)
    cli.run("pull", cli.id)
    cli.run("push", cli.id, "--repo", mirror)
    for repo in (cli.id, mirror):
        directory = cli.cwd / repo
        for path, data in read_published_files(cli, repo).items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_bytes(data)
        manifest = json.loads((directory / MANIFEST).read_text())
        assert_upstream_compatible(manifest)
        image = manifest["container"]["image"]
        cli.run("--insecure-policy", "copy", f"oci:{directory}/image:latest", f"dir:{directory}/copy", program=skopeo)
        assert (directory / "copy" / image["digest"].removeprefix("sha256:")).exists()
        cli.engine.api.remove_image(*cli.list_images())
        cli.run("-c", f"tar -C {repo}/image -c . | docker load", program="sh")
        assert cli.list_images() == [image["tag"]]
