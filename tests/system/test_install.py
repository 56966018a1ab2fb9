"""The tool installed in a separate virtual environment, without a source checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.fake_server import RESPONSE_TEXT
from support.starter import LLAMA_STARTER, STARTER

CHECKOUT = Path(__file__).parents[2]
SOURCES = ("pyproject.toml", "README.md", "src", "schemas", "images", "packages")


def run_command(*argv, cwd):
    result = subprocess.run(argv, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_wheel(source):
    run_command(sys.executable, "-m", "build", "--outdir", source.parent / "dist", cwd=source)
    (wheel_path,) = (source.parent / "dist").glob("*.whl")
    return wheel_path


def create_git_url(source):
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Sources"]):
        run_command(*git, *step, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("create_distribution", [build_wheel, create_git_url])
def test_the_installed_tool_pulls_serves_and_builds_its_starter_on_first_use(cli, base_image, create_distribution):
    source = cli.directory / "source"
    venv = cli.directory / "venv"
    source.mkdir()
    for name in SOURCES:
        copy_path = shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy
        copy_path(CHECKOUT / name, source / name)
    run_command(sys.executable, "-m", "venv", venv, cwd=cli.cwd)
    run_command(venv / "bin/pip", "install", "--no-cache-dir", create_distribution(source), cwd=cli.cwd)
    shutil.rmtree(source)
    executable = venv / "bin/tt-model"

    cli.publish()
    cli.run("pull", cli.id, "--with-weights", program=executable)
    assert cli.run("serve", "--profile", "p150x4", "--follow", "--json", program=executable).json["state"] == "ready"
    assert RESPONSE_TEXT in cli.run("curl", program=executable).out
    cli.run("stop", program=executable)
    assert cli.list_containers() == []

    assert "compiled" in cli.run("profiles", STARTER, program=executable).out
    assert "llama-cpp" in cli.run("info", LLAMA_STARTER, program=executable).out
    (data_directory,) = venv.glob("lib/*/site-packages/ttmodel/data")
    for directory in ("schemas", "images", f"packages/{STARTER}", f"packages/{LLAMA_STARTER}"):
        installed_names = {file.name for file in (data_directory / directory).glob("*.*")}
        source_names = {file.name for file in (CHECKOUT / directory).glob("*.*")}
        assert installed_names == source_names

    # The test image replaces vLLM. The unique name avoids overwriting a starter that the caller has built.
    recipe = {
        "repo": f"tt-model/{STARTER}",
        "name": f"{cli.name}-starter",
        "weights": cli.weights.id,
        "kind": "vllm",
        "arch": "cpu",
        "source": {"base_image": base_image},
        "serve": {"hardware": "cpu"},
    }
    (data_directory / "packages" / STARTER / "tt-model.yaml").write_text(yaml.safe_dump(recipe))
    # --name avoids a conflict with a starter that the caller is running.
    serve_arguments = ("serve", STARTER, "--name", cli.name)
    first_result = cli.run(*serve_arguments, program=executable)
    assert f"Building {STARTER}" in first_result.err
    assert "is ready" in first_result.out
    assert "Building" not in cli.run(*serve_arguments, program=executable).err
