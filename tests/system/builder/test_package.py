import gzip
import hashlib
import json
import shutil
import socket
import tarfile

import pytest
import yaml
from support.authors import Author, write_files
from support.manifests import LABEL, MANIFEST
from support.processes import wait_until


@pytest.fixture
def author(cli, base_image):
    return Author(cli, base_image)


def test_built_package_is_served_from_an_empty_engine(cli, author):
    text = "grüß '$USER' \"`id`\" \\\nRUN false"
    author.recipe |= {
        "extensions": {"build": [f"python3 - <<'PY'\nopen('/note', 'w').write({text!r})\nPY"]},
        "verify": ["import os, model.net; assert os.getuid() > 1000", f"assert open('/note').read() == {text!r}"],
        "serve_profiles": [{"name": "only", "description": "a | b\nc"}],
    }
    process_result = author.package("--container", "--json")
    result = process_result.json
    assert "card.performance and card.limitations" in process_result.err
    manifest = author.manifest
    image = manifest["container"]["image"]
    assert result["folder"] == str(author.staged)
    assert {path.name for path in author.staged.iterdir()} == {
        MANIFEST,
        "README.md",
        "requirements.lock",
        "code",
        "image",
    }
    assert manifest["weights"]["revision"] == cli.weights.repo.branches["main"]
    assert image["digest"] == manifest["extensions"]["image"]["config_digest"]
    assert cli.list_images() == [image["tag"]] == [f"tt-model/{cli.name}:{image['digest'][7:19]}"]
    assert str(cli.directory) not in json.dumps(manifest)
    assert f'"{socket.gethostname()}"' not in json.dumps(manifest)
    config = json.loads(author.get_blob_path(image["digest"]).read_text())["config"]
    assert not config.get("Entrypoint")
    assert config["Labels"][f"{LABEL}.repo"] == cli.id
    card = (author.staged / "README.md").read_text()
    assert "tt-model-container" in yaml.safe_load(card.split("---")[1])["tags"]
    assert "| `only` (default) | cpu | a \\| b c |" in card

    cli.engine.api.remove_image(image["tag"])
    cli.run("serve", author.staged)
    assert cli.inspect("/opt/model/model/net.py")["exists"]


def test_code_change_replaces_only_the_last_layer_and_reverting_restores_the_image(author):
    author.recipe["extensions"] = {"build": ["echo $$ > /built"]}
    author.package()
    original_layers = author.layers
    image = author.manifest["container"]["image"]
    author.code.write_text("LAYERS = 24\n")
    author.package()
    assert author.layers[:-1] == original_layers[:-1]
    assert not original_layers[-1].exists()
    with tarfile.open(author.layers[-1]) as layer:
        packaged_code = layer.extractfile("opt/model/model/net.py").read()
    assert packaged_code == (author.staged / "code/model/net.py").read_bytes() == b"LAYERS = 24\n"
    author.code.write_text("LAYERS = 36\n")
    author.recipe["serve"]["max_model_len"] = 8
    author.package()
    assert author.manifest["container"]["image"] == image


def test_side_files_are_fetched_once_hashed_and_mounted(cli, author):
    data = b"a vocabulary"
    cli.hub.ensure_repo("lab/files").commit({"vocab": data})
    (author.file.parent / "notes.txt").write_text("user data")
    remote = {"path": "/opt/vocab", "url": f"{cli.hub.url}/lab/files/resolve/main/vocab?key=hunter2"}
    author.recipe["extensions"] = {"side_files": [remote, {"path": "/etc/notes", "file": "notes.txt"}]}
    author.recipe["verify"] = ["assert open('/etc/notes').read() == 'user data'"]
    remote["sha256"] = "0" * 64
    assert f"has the sha256 {hashlib.sha256(data).hexdigest()}" in author.package_expecting_failure()
    remote["sha256"] = hashlib.sha256(data).hexdigest()
    author.package()
    remote["url"] = remote["url"].replace("/vocab", "/gone")
    author.package()
    assert "hunter2" not in json.dumps(author.manifest)
    cli.run("serve", author.staged)
    file_info = cli.inspect("/opt/vocab")
    assert (file_info["sha256"], file_info["write"]) == (remote.pop("sha256"), False)
    message = author.package_expecting_failure()
    assert "extensions.side_files[0]" in message
    assert "404" in message
    assert "hunter2" not in message


def test_host_settings_apply_to_the_build_but_are_not_in_the_image(cli, author):
    wheels = cli.directory / "wheels"
    wheels.mkdir()
    (wheels / "a.whl").write_text("wheel of " + cli.name)
    step = f"""python3 - <<'PY'
import os, socket
print("through", os.environ["https_proxy"], "to", os.environ["PIP_INDEX_URL"])
assert "BEGIN CERTIFICATE" in open(os.environ["PIP_CERT"]).read()
_, _, address, path = os.environ["PIP_FIND_LINKS"].split("/", 3)
link = socket.create_connection(address.split(":"))
link.sendall(f"GET /{{path}}a.whl HTTP/1.0\\r\\n\\r\\n".encode())
assert link.makefile().read().endswith("wheel of {cli.name}")
PY"""
    author.recipe["extensions"] = {"build": [step]}
    host_variables = {"HTTPS_PROXY": "http://hunter2@proxy.test", "PIP_INDEX_URL": "https://hunter2@index.test"}
    author.package(env=host_variables | {"PIP_FIND_LINKS": wheels})
    log = (author.staged.parent / f".{cli.name}.work/build.log").read_text()
    assert "through http://hunter2@proxy.test to https://hunter2@index.test" in log
    for path in filter(lambda path: path.is_file(), author.staged.rglob("*")):
        data = gzip.decompress(path.read_bytes()) if path in author.layers else path.read_bytes()
        assert not any(secret in data for secret in (b"hunter2", b"BEGIN CERTIFICATE", bytes(wheels))), path


def test_failed_build_reports_its_step_and_keeps_the_previous_package(cli, author):
    author.package()
    manifest = author.manifest
    tags = cli.list_images()
    author.recipe["extensions"] = {"build": ["true", "echo no compiler here; false; echo unreached"]}
    message = author.package_expecting_failure()
    assert "failed at `extensions.build[1]`" in message
    assert "no compiler here" in message
    assert "unreached" not in message
    author.recipe["extensions"] = {"apt": ["g++"]}
    assert "no apt-get" in author.package_expecting_failure()
    author.recipe |= {"extensions": {}, "verify": ["import model.net", "import model.missing"]}
    message = author.package_expecting_failure()
    assert "verify[1]" in message
    assert "No module named 'model.missing'" in message
    assert (author.manifest, cli.list_images()) == (manifest, tags)
    assert all(layer.exists() for layer in author.layers)


def test_interrupt_cancels_the_build_and_stages_nothing(cli, author):
    author.recipe["extensions"] = {"build": [f"python3 -c 'import time; time.sleep(60)' {cli.name}"]}
    process = cli.start("package", author.save())
    process.wait_for("extensions.build[0]")
    assert process.interrupt().code == 130
    assert not author.staged.exists()
    assert not cli.list_images()


def test_prune_removes_resources_of_a_killed_build_but_not_a_running_one(cli, author):
    def get_build_resources():
        return [len(cli.list_containers()), len(cli.list_images()), (author.work_directory / "new").exists()]

    author.recipe["verify"] = ["import time; time.sleep(600)"]
    process = cli.start("package", author.save())
    wait_until(lambda: any(container.status == "running" for container in cli.list_containers()), timeout=120)
    cli.run("cache", "prune")
    process.kill()
    assert get_build_resources() == [1, 2, True]
    cli.run("cache", "prune")
    assert get_build_resources() == [0, 0, False]


def test_build_with_docker_snap_avoids_the_temporary_directory_and_reports_confinement(cli, author):
    confinement_check = 'case "$*" in *"$TMPDIR"* | */.hidden/*) echo "permission denied"; exit 1 ;; esac'
    clients = filter(None, (shutil.which("docker", path=directory) for directory in cli.env["PATH"].split(":")))
    snaps = []
    for index, client in enumerate(clients):
        snaps.append(
            write_files(
                cli.directory / f"bin-{index}", {"snap": f'#!/bin/sh\n{confinement_check}\nexec {client} "$@"\n'}
            )
        )
        (snaps[-1] / "docker").symlink_to("snap")
    (cli.directory / "private").mkdir()
    author.env = {"PATH": ":".join(map(str, [*snaps, cli.env["PATH"]])), "TMPDIR": cli.directory / "private"}
    author.package()
    assert "Docker's snap" in cli.run_expecting_failure("package", author.file, "--out", ".hidden", env=author.env).err


def test_local_substitute_replaces_an_unavailable_base_image(cli, author, base_image):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        port = unused_socket.getsockname()[1]
        requested_image = author.recipe["source"]["base_image"] = f"127.0.0.1:{port}/{cli.name}:1"
        substitute_image = f"tt-model/base-127.0.0.1-{port}-{cli.name}:1"
        assert substitute_image in author.package_expecting_failure()
        cli.engine.api.tag(base_image, *substitute_image.split(":"))
        try:
            assert "local substitute" in author.package().err
        finally:
            cli.engine.api.remove_image(substitute_image)
    base_image_record = author.manifest["container"]["built"]["base_image"]
    assert (base_image_record["name"], base_image_record["stand_in"]) == (requested_image, substitute_image)


def test_invalid_inputs_are_reported_before_the_build(cli, author):
    assert "no recipe" in cli.run_expecting_failure("package", "nothing.yaml").err
    assert "`docker` client" in author.package_expecting_failure(env={"PATH": cli.cwd})
    author.staged.mkdir(parents=True)
    (author.staged / "thesis.tex").write_text("user data")
    assert "not a staged package" in author.package_expecting_failure()
    assert (author.staged / "thesis.tex").read_text() == "user data"
    shutil.rmtree(author.staged)
    author.recipe["weights"] = {"repo": cli.weights.id, "revision": "v9"}
    assert "v9" in author.package_expecting_failure()
    author.recipe["runtime"] = {"lock": "pins.txt"}
    assert "runtime.lock" in author.package_expecting_failure()
    assert not author.staged.exists()
