"""The real starters, built under a test's package name and published to its Hub."""

import os
import shutil
from pathlib import Path

import yaml

from support.hub import collect_files
from support.manifests import MANIFEST

STARTER = "smollm2-135m-cpu"
LLAMA_STARTER = "smollm2-135m-llama"
PACKAGES = Path(__file__).parents[2] / "packages"
RECIPES = {name: yaml.safe_load((PACKAGES / name / "tt-model.yaml").read_text()) for name in (STARTER, LLAMA_STARTER)}
RECIPE = RECIPES[STARTER]
STARTER_TIMEOUT_SECONDS = 3600


def publish_starter(cli, starter=STARTER):
    """Publish the package, and its weights at the commit that it pins."""
    from huggingface_hub import snapshot_download

    staged, weights = _build_starter(cli, starter), RECIPES[starter]["weights"]
    cli.hub.ensure_repo(cli.id).commit(collect_files(staged))
    shutil.rmtree(staged / "image")
    snapshot = snapshot_download(
        weights["repo"],
        revision=weights["revision"],
        allow_patterns=weights["allow_patterns"],
        cache_dir=cli.directory / "staged-weights",
    )
    repo = cli.hub.ensure_repo(weights["repo"])
    repo.commits[weights["revision"]] = repo.commits[repo.commit(collect_files(Path(snapshot)))]
    assert weights["revision"] in (staged / MANIFEST).read_text()


def _build_starter(cli, starter):
    """Build `starter` with the caller's proxy, pip and Hub settings."""
    directory = shutil.copytree(PACKAGES / starter, cli.directory / "recipe")
    (directory / "tt-model.yaml").write_text(yaml.safe_dump(RECIPES[starter] | {"repo": cli.id, "name": cli.name}))
    author_directories = {"XDG_CACHE_HOME": cli.directory / "author", "HF_HOME": cli.directory / "author/hf"}
    env = os.environ | {"HF_ENDPOINT": os.environ.get("HF_ENDPOINT", "https://huggingface.co")} | author_directories
    built = cli.start("package", directory, "--out", cli.directory / "staged-starter", "--json", env=env).wait(
        STARTER_TIMEOUT_SECONDS
    )
    assert built.code == 0, str(built)
    cli.engine.api.remove_image(built.json["image"])
    return Path(built.json["folder"])
