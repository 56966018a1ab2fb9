"""Packaging a custom server from a Dockerfile, and rebuilding it after an edit."""

import json
import os
import shutil

import pytest
from support.authors import ServerAuthor, read_layer_files, write_files
from support.manifests import MANIFEST

WRITE_STAMP_COMMAND = "read stamp < /proc/sys/kernel/random/uuid; echo $stamp > /stamp"
INSTALL_SCRIPT = (
    "import os, sys; os.makedirs(path := sys.path[-1] + '/Left_Pad-1.0.dist-info'); "
    "print('Name: Left_Pad', 'Version: 1.0', sep=chr(10), file=open(path + '/METADATA', 'w'))"
)
# The base image's Python has no venv module.
CREATE_VENV_SCRIPT = (
    "import os, sys; os.makedirs('/opt/venv/bin'); os.symlink(sys.executable, '/opt/venv/bin/python3'); "
    "os.makedirs('/opt/venv/lib/python%d.%d/site-packages' % sys.version_info[:2]); "
    "print('home = /usr/bin', file=open('/opt/venv/pyvenv.cfg', 'w'))"
)


@pytest.fixture
def author(cli, base_image):
    return ServerAuthor(cli, base_image)


def use_dockerfile(author, *lines):
    write_files(author.directory, {"docker/custom.Dockerfile": "\n".join(lines)})
    author.recipe |= {"source": {"dockerfile": "docker/custom.Dockerfile"}, "runtime": None}


def test_dockerfile_determines_the_command_working_directory_and_lock(cli, author, base_image):
    instructions = ("WORKDIR /srv/model", 'ENTRYPOINT ["python3", "server.py"]', 'CMD ["8123"]', "EXPOSE 8123")
    use_dockerfile(author, f"FROM {base_image}", "COPY . /srv", *instructions)
    write_files(author.directory, {".env": "KEY=1", "notes.txt": "", ".dockerignore": "*.txt"})
    error_output = author.package_expecting_failure()
    assert "extensions.port" in error_output
    assert "exposes 8123" in error_output
    author.recipe |= {
        "extensions": {"port": 8123, "build": [f'python3 -c "{INSTALL_SCRIPT}"']},
        "verify": ["import word"],
    }
    author.package()
    manifest = author.manifest
    assert manifest["container"]["runtime"]["command"] == ["python3", "server.py", "8123"]
    assert (manifest["extensions"]["version"], manifest["weights"]) == (2, None)
    assert "left-pad==1.0" in (author.staged / "requirements.lock").read_text().split()
    packaged_paths = {name for layer in author.layers for name in read_layer_files(layer)}
    assert "srv/model/word.py" in packaged_paths
    assert not packaged_paths & {"srv/.env", "srv/notes.txt", "srv/tt-model.yaml"}
    cli.run("serve", author.file)
    assert author.fetch_response() == {"word": "one", "cwd": "/srv/model", "argv": ["8123"]}
    author.set_message("two")
    cli.run("restart", author.directory)
    assert author.fetch_response()["word"] == "two"


@pytest.mark.parametrize(
    ("steps", "python"),
    [
        ([f'RUN python3 -c "{CREATE_VENV_SCRIPT}"'], "/opt/venv/bin/python3"),
        (["ARG HOME=/home/user", "ENV PATH=/home/user/.local/bin:$PATH"], "python3"),
    ],
    ids=["venv", "user"],
)
def test_lock_lists_packages_outside_the_system_python(author, base_image, steps, python):
    site_directory = "site.getsitepackages()[0]" if "venv" in python else "site.getusersitepackages()"
    install = INSTALL_SCRIPT.replace("sys.path[-1]", site_directory).replace("os, sys", "os, site, sys")
    command = json.dumps([python, "server.py", "{port}"])
    use_dockerfile(author, f"FROM {base_image}", *steps, f'RUN {python} -c "{install}"', f"CMD {command}")
    author.package()
    assert "left-pad==1.0" in (author.staged / "requirements.lock").read_text().split()


def test_image_needs_no_python_or_shell_and_dockerfile_errors_are_reported(author):
    use_dockerfile(author, "FROM scratch", "COPY absent /", 'CMD ["/server", "{port}"]')
    error_output = author.package_expecting_failure()
    assert "source.dockerfile" in error_output
    assert "absent" in error_output
    use_dockerfile(author, "FROM scratch", "COPY model /", 'CMD ["/server", "{port}"]')
    assert "cannot list" not in author.package().err
    assert (author.staged / "requirements.lock").read_text() == ""
    assert author.manifest["extensions"]["version"] == 1
    author.recipe["verify"] = ["pass"]
    assert "no python3" in author.package_expecting_failure()


def test_base_image_provides_the_command_and_a_new_image_id_rebuilds(cli, author, base_image):
    def commit_base_image(port):
        container = cli.engine.containers.create(base_image, ["true"])
        changes = ["ENTRYPOINT []", f'CMD ["python3", "-m", "model.server", "{port}"]', "WORKDIR /tmp"]
        container.commit(f"tt-model/{cli.name}", "custom", changes=changes)
        container.remove()

    author.recipe |= {"runtime": None, "extensions": {"port": 8123}, "verify": ["import model.word"]}
    author.recipe["source"]["base_image"] = f"tt-model/{cli.name}:custom"
    for port in ("1", "8123"):
        commit_base_image(port)
        author.package()
        assert author.manifest["container"]["runtime"]["command"][-1] == port
        config = json.loads(author.get_blob_path(author.manifest["container"]["image"]["digest"]).read_text())
        assert config["config"]["WorkingDir"] == "/tmp"
        cli.engine.api.remove_image(f"tt-model/{cli.name}:custom")


def test_unchanged_inputs_reuse_the_image_unless_rebuild_is_requested(cli, author):
    author.recipe["extensions"] = {"build": [WRITE_STAMP_COMMAND]}
    author.recipe["source"]["code"] = ["."]
    author.package()
    manifest_bytes = (author.staged / MANIFEST).read_bytes()
    image = author.manifest["container"]["image"]
    cli.engine.api.remove_image(image["tag"])
    shutil.rmtree(author.work_directory)
    author.package(env={"PATH": "/nonexistent"})
    assert (author.staged / MANIFEST).read_bytes() == manifest_bytes
    assert cli.list_images() == [image["tag"]]
    author.recipe["card"] = {"description": "Fewer typos."}
    author.package(env={"PATH": "/nonexistent"})
    assert author.manifest["container"]["image"] == image
    assert "Fewer" in (author.staged / "README.md").read_text()
    layer = author.layers[-2]
    original_bytes = layer.read_bytes()
    layer.write_bytes(bytes(len(original_bytes)))
    author.package()
    assert layer.read_bytes() == original_bytes
    author.package("--rebuild")
    assert author.manifest["container"]["image"] != image


def test_serve_rebuilds_in_the_output_directory_and_failed_restart_keeps_the_server(cli, author):
    assert "builds nothing" in cli.run_expecting_failure("serve", author.save(), "--print").err
    assert not cli.list_images()
    cli.cwd = author.directory
    output_directory = cli.directory / "elsewhere"
    cli.run("package", "--out", output_directory)
    author.set_message("two")
    cli.run("serve", ".", "--print")
    assert "one" in (output_directory / cli.name / "code/model/word.py").read_text()
    cli.run("serve", ".")
    assert author.fetch_response()["word"] == "two"
    assert not (author.directory / "build").exists()
    container = cli.get_container()
    author.recipe["verify"] = ["raise SystemExit('a bad edit')"]
    assert "a bad edit" in cli.run_expecting_failure("restart", author.save()).err
    assert cli.get_container().attrs["State"]["StartedAt"] == container.attrs["State"]["StartedAt"]


def test_unmatched_weights_pattern_is_rejected_and_unmatched_wildcard_warns(cli, author):
    author.recipe["weights"] = {"repo": cli.weights.id, "allow_patterns": ["confg.json"]}
    assert "Did you mean `config.json`" in author.package_expecting_failure()
    author.recipe["weights"]["allow_patterns"] = ["config.json", "*.onnx"]
    author.recipe |= {"arch": "blackhole", "serve": {"hardware": "p150", "mesh_device": "P150"}}
    author.recipe["extensions"] = {"health": "/ready"}
    warnings = " ".join(author.package().err.split())
    assert "`*.onnx` matches no file" in warnings
    assert "cannot serve this package" in warnings


def test_shell_form_command_expands_variables_and_rejects_extra_arguments(cli, author, base_image):
    instructions = ("ENV port=8123", "WORKDIR /srv", "CMD python3 server.py ${port}")
    use_dockerfile(author, f"FROM {base_image}", "COPY model /srv", *instructions)
    author.recipe |= {"extensions": {"port": 8123}}
    author.recipe["serve"]["args"] = ["--threads", "4"]
    assert "exec form" in author.package_expecting_failure()
    del author.recipe["serve"]["args"]
    author.package()
    assert "exec form" in cli.run_expecting_failure("serve", author.file, "--", "--threads", "4").err
    cli.run("serve", author.file)
    assert author.fetch_response()["argv"] == ["8123"]
    cli.run("logs", author.directory)
    assert cli.run("stop", author.directory, "--json").json


def test_build_detects_content_changes_with_equal_size_and_mtime_and_ignores_evidence(author):
    use_dockerfile(author, "FROM scratch", "COPY . /", 'CMD ["/server", "{port}"]')

    def build_image(fill_byte):
        large_file = author.directory / "large"
        large_file.write_bytes(fill_byte * (9 << 20))
        large_file.chmod(0o644)
        os.utime(large_file, (1, 1))
        author.package()
        return author.manifest["container"]["image"]["digest"]

    second_digest = build_image(b"b")
    assert build_image(b"a") != second_digest
    write_files(author.directory, {"tiny-default-evidence-20260101-120000/qualify.json": "{}"})
    assert build_image(b"b") == second_digest
