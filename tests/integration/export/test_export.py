import json

import pytest
import yaml
from support.manifests import MANIFEST
from support.pulls import compute_sha256, get_store_directory
from support.registry import Registry

from ttmodel.manifest.cache_key import compute_fingerprint

IMAGE = "registry.example/acme/model@sha256:" + "1" * 64


def parse_objects(result):
    return {resource["kind"]: resource for resource in yaml.safe_load_all(result.out)}


def get_pod_spec(result):
    return parse_objects(result)["Deployment"]["spec"]["template"]["spec"]


def get_fetch_plan(result):
    return json.loads(parse_objects(result)["ConfigMap"]["data"]["plan.json"])


@pytest.mark.smoke
def test_an_export_pins_the_weights_changes_nothing_and_shows_no_secret(cli):
    cli.publish(edit=lambda manifest: manifest["weights"].update(revision="main"))
    head = cli.weights.repo.resolve("main")
    secrets = {"HF_TOKEN": cli.hub.create_token(), "TT_MODEL_API_KEY": "open-sesame", "OTHER": "hush-hush"}
    options = (cli.id, "--with-token", "--env", "OTHER", "--env", "UNSET", "--env", "MY_KEY=quiet-now")
    for format_arguments in (["compose"], ["systemd"], ["kubernetes", "--image", IMAGE]):
        result = cli.run("export", *format_arguments, *options, "--", "--seed", "7", env=secrets)
        assert not any(secret in result.out + result.err for secret in (*secrets.values(), "quiet-now"))
        assert all(
            text in result.out for text in ("VLLM_API_KEY", "HF_TOKEN", "OTHER", "UNSET", "MY_KEY", "--seed", head)
        )
        assert ("--with-weights" in result.err) == (format_arguments[0] != "kubernetes")
    assert {path for path, _, _ in get_fetch_plan(result)["weights"][0]["files"]} == set(cli.weights.files)
    assert list(cli.home.iterdir()) == cli.list_images() == []


def test_image_is_pinned_by_digest_and_a_tag_must_match_it(cli, tmp_path):
    package = cli.publish()
    other = cli.stage(version=2)
    assert f"tt-model push {cli.id} --repo oci://" in cli.run_expecting_failure("export", "kubernetes", cli.id).err
    with Registry(tmp_path / "registry") as registry:
        registry.push(package.image, "models/tiny", "v1")
        registry.push(other.image, "models/tiny", "v2")
        export_arguments = ("export", "kubernetes", cli.id)
        repository = f"{registry.host}/models/tiny"
        spec = get_pod_spec(cli.run(*export_arguments, "--image", f"{repository}:v1"))
        pinned = f"{repository}@{package.image.manifest_digest}"
        assert [container["image"] for container in (*spec["initContainers"], *spec["containers"])] == [pinned, pinned]
        assert "is not the image of" in cli.run_expecting_failure(*export_arguments, "--image", f"{repository}:v2").err
        assert "has no" in cli.run_expecting_failure(*export_arguments, "--image", f"{repository}:v3").err

        image_location = {"registry": f"{registry.host}/models", "repository": "tiny", "tag": "tiny:v1"}
        cli.publish(edit=lambda manifest: manifest["container"]["image"].update(image_location))
        assert get_pod_spec(cli.run(*export_arguments))["containers"][0]["image"] == pinned


def test_standalone_manifest_exports_offline_unless_its_weights_are_unpinned(cli):
    manifest = cli.stage().manifest
    cli.env |= {"HF_HUB_OFFLINE": "1", "DOCKER_HOST": f"unix://{cli.directory}/none"}
    (cli.cwd / MANIFEST).write_text(json.dumps(manifest))
    result = cli.run("export", "kubernetes", MANIFEST, "--image", IMAGE)
    assert "the pods will" in result.err
    assert get_fetch_plan(result)["weights"][0]["ignore"] == ["original/*"]
    assert "ExecStart=" in cli.run("export", "systemd", MANIFEST).out
    manifest["weights"]["revision"] = None
    (cli.cwd / MANIFEST).write_text(json.dumps(manifest))
    assert cli.run_expecting_failure("export", "kubernetes", MANIFEST, "--image", IMAGE).out == ""


def test_cluster_cache_path_depends_on_the_image_and_the_mesh(cli):
    cli.publish()
    variants = [(IMAGE, "p150"), (IMAGE, "p150x2"), (IMAGE.replace("1", "2"), "p150")]
    results = (
        cli.run("export", "kubernetes", cli.id, "--image", image, "--profile", profile) for image, profile in variants
    )
    assert len({get_fetch_plan(result)["folders"][0] for result in results}) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["kubernetes", "--image", "Not An Image"], "not an image in a registry"),
        (["kubernetes", "--image", IMAGE, "--", "--api-key", "k"], "cannot be passed to"),
        (["compose", "--replicas", "2"], "No such option"),
        (["systemd", "--env", "NOTE=\udcff"], "not UTF-8"),
    ],
)
def test_invalid_input_prints_nothing(cli, arguments, cause):
    cli.publish()
    result = cli.run_expecting_failure("export", arguments[0], cli.id, *arguments[1:])
    assert cause in result.err
    assert result.out == ""


def test_export_reuses_the_devices_and_port_of_the_running_server(cli):
    cli.publish()
    server = cli.run("serve", cli.id, "--profile", "p150", "--device-id", "2", "--json").json
    (service,) = yaml.safe_load(cli.run("export", "compose", "--profile", "p150").out)["services"].values()
    assert service["devices"][0].endswith("/2")
    assert service["ports"][0].endswith(server["endpoint"][-6:])


@pytest.fixture
def signed_reference(cli, tmp_path):
    """The reference of a signed package with its weights and its cache. `site.pub` is its key."""
    cli.publish(kind="vllm")
    cli.run("trust", "keygen", "site")
    for command in ("serve", "stop"):
        cli.run(command, cli.id)
    with Registry(tmp_path / "registry") as registry:
        reference = f"oci://{registry.host}/{cli.id}:v1"
        cli.run("push", cli.id, "--repo", reference, "--sign", "site.key", "--with-weights")
        cli.run("push", cli.id, "--repo", reference, "--with-cache")
        yield reference


def test_pods_use_the_serve_cache_key_and_obey_the_trust_policy(cli, signed_reference):
    [cache_directory] = (get_store_directory(cli) / "_caches").iterdir()
    cli.hub.stop()
    cli.create_home()
    result = cli.run("export", "kubernetes", signed_reference)
    unrestricted_plan = get_fetch_plan(result)
    assert unrestricted_plan["cache"] == f"caches/{cache_directory.name}"
    assert len(unrestricted_plan["published"]["caches"]) == 1
    [repo] = unrestricted_plan["weights"]
    assert {path: digest for path, _, digest in repo["files"]} == {
        path: f"sha256:{compute_sha256(data)}" for path, data in cli.weights.files.items()
    }
    assert not {"url", "listing"} & set(repo)
    repository, _, digest = get_pod_spec(result)["containers"][0]["image"].partition("@")
    first_release_key = compute_fingerprint([digest, [f"{cli.weights.id}@{cli.weights.pin}"], "cpu", "cpu"])
    assert unrestricted_plan["earlier_caches"] == [f"caches/{first_release_key}"]
    assert unrestricted_plan["inherits_cache"]

    cli.run("trust", "add", "site.pub", "--for", "*")
    result = cli.run("export", "kubernetes", signed_reference)
    policy_plan = get_fetch_plan(result)
    assert "no trusted key has signed it" in result.err
    assert not policy_plan["published"]
    assert not policy_plan["inherits_cache"]
    cli.run("serve", signed_reference)
    [cache_directory] = (get_store_directory(cli) / "_caches").iterdir()
    assert policy_plan["cache"] == f"caches/{cache_directory.name}" != unrestricted_plan["cache"]
    assert (
        cli.run_expecting_failure(
            "export", "kubernetes", signed_reference, "--image", f"{repository}@sha256:{'1' * 64}"
        ).out
        == ""
    )
    cli.run("trust", "remove", "site.pub")
    assert cli.run_expecting_failure("export", "kubernetes", signed_reference).out == ""
