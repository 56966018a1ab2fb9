"""End-to-end builds of images/tenstorrent.Dockerfile with a fake tt-metal."""

import gzip
import json
import socket

import pytest
from support import fake_tt_metal
from support.authors import Author, commit_files, read_layer_files, run_git, write_files
from support.fake_tt_metal import PLUGIN, VERSION, VLLM, make_project_files, write_wheel
from support.hub import collect_files


@pytest.fixture(scope="module")
def build_variables(tmp_path_factory):
    return fake_tt_metal.build_variables(tmp_path_factory.mktemp("fake-tt-metal"))


@pytest.fixture
def tt_metal(cli):
    return fake_tt_metal.create_tt_metal(cli.cwd / "my tt-metal")


@pytest.fixture
def author(cli, tt_metal, build_variables):
    author = Author(cli, None)
    author.env = build_variables
    author.recipe |= {
        "arch": "blackhole",
        "source": {
            "tt_metal": tt_metal.name,
            "code": ["models/common", "models/tiny"],
            "ubuntu": "24.04",
            "python": fake_tt_metal.PYTHON,
        },
        "serve": {"hardware": "p150", "mesh_device": "P150", "max_num_seqs": 1, "block_size": 64},
    }
    return author


def make_version_assertion(name, version):
    return f"import importlib.metadata as m; assert m.version({name!r}) == {version!r}, m.version({name!r})"


def test_vllm_plugin_from_a_release_and_a_checkout_rebuilds_incrementally(cli, author, tt_metal):
    plugin = cli.cwd / "plugin"
    pinned_commit = commit_files(plugin, PLUGIN, tag="v0.3.0")
    run_git(plugin, "remote", "add", "origin", "https://me:hunter2@git.example.org/acme/plugin.git")
    author.recipe |= {
        "kind": "vllm-plugin",
        "runtime": {
            "vllm": {"version": VERSION},
            "plugin": {"path": str(plugin)},
            "extra_models_dir": "models/tiny/bundles",
            "overrides": ["six==1.15.0"],
        },
        "verify": [
            "import ttnn; assert ttnn.CORES == 140",
            "import importlib.util as u; assert not u.find_spec('torchaudio') and not u.find_spec('models.other')",
            "import os; assert sorted(os.listdir('/opt/tt-metal/build')) == ['lib', 'profiler']",
            "import os; assert os.listdir('/opt/tenstorrent/sfpi')",
            "import tracy; (tracy.TRACES / 'a').touch()",
            "assert open('/opt/tt-metal/runtime/version').read() == 'v0.78.0\\n'",
            "import subprocess; assert subprocess.check_output('tt-smi') == b'reset\\n'",
            make_version_assertion("ttnn", "0.78.0"),
        ],
    }
    author.package()
    manifest = author.manifest
    build_info = manifest["container"]["built"]
    assert (manifest["tt_metal_version"], build_info["tt_metal"]["dirty"]) == ("0.78.0", False)
    assert build_info["plugin"] == {
        "sha": pinned_commit,
        "repo": "https://git.example.org/acme/plugin.git",
        "dirty": False,
        "pushed": False,
    }
    lock = (author.staged / "requirements.lock").read_text()
    assert {f"torch=={VERSION}+cpu", f"torchvision=={VERSION}+cpu", "six==1.15.0"} <= set(lock.split())
    assert "vllm" not in lock
    assert "ttnn" not in lock
    config = author.get_blob_path(build_info["image_digest"]).read_text()
    for text in (json.dumps(manifest), (author.staged / "README.md").read_text(), config):
        assert not any(
            private_value in text for private_value in (str(cli.directory), "hunter2", f'"{socket.gethostname()}"')
        )
    index = author.env["PIP_FIND_LINKS"].encode()
    assert not any(index in gzip.decompress(layer.read_bytes()) for layer in author.layers)

    cli.engine.api.remove_image(build_info["image"])
    cli.run("serve", author.staged, "--env", "VLLM_PLUGINS=none")
    server_info = cli.inspect()
    assert server_info["program"] == "vllm"
    assert "VLLM_PLUGINS" not in server_info["env"]
    assert server_info["env"]["EXTRA_MODELS_DIR"] == "/opt/tt-metal/models/tiny/bundles"
    assert cli.inspect(server_info["env"]["TT_METAL_LOGS_PATH"])["write"]
    cli.run("stop")

    # The model has both committed and uncommitted changes.
    layer_mtimes = {layer: layer.stat().st_mtime_ns for layer in author.layers}
    head = commit_files(tt_metal, {"models/tiny/more.py": ""})
    write_files(tt_metal, {"models/tiny/net.py": "class Net:\n    LAYERS = 24\n"})
    assert "Uncommitted changes in tt_metal" in author.package().err
    *base_layers, code_layer = author.layers
    assert {layer: layer.stat().st_mtime_ns for layer in base_layers} == dict(list(layer_mtimes.items())[:-1])
    staged_files = {
        f"opt/tt-metal/{name}": path.read_bytes() for name, path in collect_files(author.staged / "code").items()
    }
    assert read_layer_files(code_layer) == staged_files
    assert b"24" in staged_files["opt/tt-metal/models/tiny/net.py"]
    source_record = author.manifest["container"]["built"]["tt_metal"]
    assert (source_record["sha"], source_record["describe"]) == (head, f"v0.78.0-1-g{head[:10]}-dirty")

    # The plugin changes.
    write_files(plugin, {"vllm_tt_plugin/__init__.py": "STATE = 'later'\n"})
    author.recipe["verify"] = ["import vllm_tt_plugin as p; assert p.STATE == 'later'"]
    author.package()
    new_paths = [
        name for layer in author.layers if layer not in (*base_layers, code_layer) for name in read_layer_files(layer)
    ]
    assert any(name.endswith(".pyc") for name in new_paths)
    assert all("vllm_tt_plugin" in name for name in new_paths)

    # The model's entry point fails to import, and then tt-metal fails to compile.
    manifest = author.manifest
    write_files(tt_metal, {"models/tiny/bundles/tiny/adapter.py": "import models.other.net\n"})
    message = author.package_expecting_failure()
    assert "EXTRA_MODELS_DIR" in message
    assert "No module named 'models.other'" in message
    write_files(tt_metal, {"tt_metal/metal.c": "int cores(void) { return undeclared; }\n"})
    message = author.package_expecting_failure()
    assert "failed at `source.tt_metal`" in message
    assert "metal.c:1" in message
    assert author.manifest == manifest
    assert all(layer.exists() for layer in author.layers)


def test_vllm_plugin_from_a_wheel_with_a_lock_and_an_extension(cli, author, tt_metal):
    write_wheel(cli.cwd / "dist", "vllm", "0.26.0+empty", VLLM["vllm/__init__.py"], "vllm", requires=["absent>=999"])
    write_wheel(cli.cwd / "dist", "helper", "1.0")
    pinned_commit = commit_files(cli.directory / "plugin", PLUGIN)
    write_files(tt_metal / "models/tiny/ext", make_project_files("tiny-ext"))
    (tt_metal / "models/tiny/bundles").rename(tt_metal / "models/tiny/ext/extra_models")
    (author.file.parent / "pins.txt").write_text("torch==999.2+cpu\n")
    author.recipe |= {
        "kind": "vllm-plugin",
        "runtime": {
            "vllm": {"wheel": "dist/vllm-*.whl"},
            "plugin": {"repo": str(cli.directory / "plugin"), "ref": "main"},
            "extension": "models/tiny/ext",
            "wheels": [str(cli.cwd / "dist/helper-*")],
            "lock": "pins.txt",
        },
        "verify": ["import tiny_ext, helper", make_version_assertion("torch", "999.2+cpu")],
    }
    author.package()
    container = author.manifest["container"]
    assert container["built"]["vllm"] == {"wheel": "vllm-0.26.0+empty-py3-none-any.whl"}
    assert container["runtime"]["plugin"]["ref"] == pinned_commit
    assert str(cli.directory) not in json.dumps(container)
    assert (author.staged / "requirements.lock").read_text() == "torch==999.2+cpu\n"
    cli.run("serve", author.staged)
    assert cli.inspect()["env"]["TT_VLLM_BUILTIN_MODELS"] == "0"


def test_vllm_plugin_from_a_non_git_directory_and_a_release(cli, author):
    author.recipe |= {
        "kind": "vllm-plugin",
        "runtime": {
            "vllm": {"path": str(write_files(cli.cwd / "vllm", VLLM))},
            "plugin": {"version": VERSION},
            "wheels": [str(write_wheel(cli.cwd, "torch", "3.0+cpu"))],
        },
        "verify": [make_version_assertion("torch", "3.0+cpu")],
    }
    author.package()
    cli.run("serve", author.staged)
    assert not {"EXTRA_MODELS_DIR", "TT_VLLM_BUILTIN_MODELS"} & set(cli.inspect()["env"])


def test_vllm_fork_with_every_source_from_git(cli, author, tt_metal):
    fork = cli.directory / "fork"
    pinned_commit = commit_files(
        fork, VLLM | make_project_files("vllm-tt-plugin", subdirectory="plugins/vllm-tt-plugin/"), tag="v0.26.0"
    )
    commit_files(fork, {"vllm/__init__.py": "raise ImportError('past the tag')"})
    run_git(tt_metal, "config", "--file", cli.home / ".gitconfig", "protocol.file.allow", "always")
    author.recipe["source"]["tt_metal"] = {"repo": tt_metal.as_uri(), "ref": "main"}
    author.recipe |= {
        "kind": "vllm-fork",
        "runtime": {"vllm": {"repo": fork.as_uri(), "ref": "v0.26.0"}, "model_dir": "models/tiny"},
        "verify": [
            "import vllm; assert vllm.__file__.startswith('/opt/vllm/')",
            make_version_assertion("vllm", "0.26.0"),
        ],
    }
    author.package()
    build_info = author.manifest["container"]["built"]
    assert (build_info["vllm"]["sha"], build_info["tt_metal"]["sha"]) == (
        pinned_commit,
        run_git(tt_metal, "rev-parse", "HEAD"),
    )
    assert (build_info["tt_metal"]["mode"], build_info["tt_metal"]["remote"]) == ("git", None)
    cli.run("serve", author.staged)
    assert cli.inspect()["program"] == "run_vllm_server"


def test_tt_dit_server_on_real_uvicorn_with_a_package_in_its_extra_code(cli, author):
    commit_files(cli.directory / "ops", make_project_files("tiny-ops", subdirectory="ops/"))
    author.recipe["source"]["extra_code"] = [
        {"root": {"repo": str(cli.directory / "ops"), "ref": "main"}, "paths": ["ops"]}
    ]
    author.recipe |= {
        "kind": "tt-dit-server",
        "runtime": {"app": "models.tiny.app:app", "packages": ["/opt/tt-metal/ops"]},
        "verify": ["import tiny_ops, PIL"],
    }
    author.package()
    cli.run("serve", author.staged)
    server_info = cli.inspect()
    assert (server_info["cores"], server_info["cwd"]) == (140, "/home/tt/work")
    assert [server["killed"] for server in cli.run("stop", "--json").json] == [False]


def test_http_server_with_build_steps_runs_as_any_user(cli, author, tt_metal):
    (tt_metal / "ttnn/ttnn/__init__.py").chmod(0o600)
    script = "import ttnn; from models.common import fake_server; fake_server.main('http-server')"
    author.recipe |= {
        "kind": "http-server",
        "runtime": {"command": ["python", "-c", script, "--port", "{port}"], "packages": ["six"]},
        "extensions": {"apt": ["bc"], "build": ["python -m pip install toml==0.10.2", "echo 6*7 | bc > /answer"]},
        "verify": ["import six; assert open('/answer').read() == '42\\n'"],
    }
    image = author.package("--json").json["image"]
    assert "toml==0.10.2" in (author.staged / "requirements.lock").read_text()
    cli.run("serve", author.staged)
    assert cli.inspect()["program"] == "http-server"
    write_script = "import tracy, ttnn; open('logs/a', 'w'); open('/cache/a', 'w'); open(tracy.TRACES / 'a', 'w')"
    run_arguments = ["run", "--rm", "--network=none", "--user=4321:4321", image]
    cli.run(*run_arguments, "python", "-c", write_script, program="docker")
    assert "tt-model serve" in cli.run_expecting_failure(*run_arguments, program="docker").err
