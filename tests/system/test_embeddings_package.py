"""The embeddings example: built from its Dockerfile, and served by real onnxruntime with real weights."""

import base64
import os
import shutil
import struct
from pathlib import Path

import httpx2
import pytest
import yaml
from support.authors import BUILD_TIMEOUT_SECONDS
from support.hub import collect_files

from ttmodel.builder.host_settings import read_pip_settings
from ttmodel.utils import resources

PACKAGE_DIRECTORY = resources.get_resource_directory("packages") / "minilm-embeddings-cpu"
RECIPE = yaml.safe_load((PACKAGE_DIRECTORY / "tt-model.yaml").read_text())
SIMILAR_PAIRS = [
    ("How do I reset my password?", "I forgot my login and need a new one."),
    ("A cat sat on the mat.", "A kitten is resting on the rug."),
    ("The central bank raised interest rates.", "Borrowing money became more expensive."),
]


def copy_weights_to_hub(cli):
    """Copy the real weights to the fake Hub, at the commit that the recipe pins."""
    from huggingface_hub import snapshot_download

    weights = RECIPE["weights"]
    options = {key: weights[key] for key in ("revision", "allow_patterns")}
    snapshot = snapshot_download(weights["repo"], cache_dir=cli.directory / "staged-weights", **options)
    repo = cli.hub.ensure_repo(weights["repo"])
    repo.commits[weights["revision"]] = repo.commits[repo.commit(collect_files(Path(snapshot)))]


def build_package(cli):
    """Build the example with the caller's pip and proxy settings, which it needs to reach Debian and PyPI."""
    shutil.copytree(PACKAGE_DIRECTORY, cli.cwd, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build"))
    (cli.cwd / "tt-model.yaml").write_text(yaml.safe_dump(RECIPE | {"repo": cli.id, "name": cli.name}))
    env = {"PIP_" + key.upper().replace("-", "_"): value for key, value in read_pip_settings(os.environ).items()}
    env |= {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy") or key == "SSL_CERT_FILE"}
    result = cli.start("package", "tt-model.yaml", "--json", env=env).wait(BUILD_TIMEOUT_SECONDS)
    assert result.code == 0, str(result)
    return Path(cli.cwd, result.json["folder"])


def request_embeddings(cli, **request):
    return httpx2.post(f"{cli.get_endpoint()}/v1/embeddings", json=request, trust_env=False, timeout=60)


def compute_dot_product(first, second):
    return sum(left * right for left, right in zip(first, second, strict=True))


def test_example_is_built_returns_semantic_embeddings_and_qualifies(cli):
    copy_weights_to_hub(cli)
    cli.create_host("cpu")
    staged = build_package(cli)
    pins = {
        line for line in (PACKAGE_DIRECTORY / "requirements.txt").read_text().splitlines() if not line.startswith("#")
    }
    assert pins <= set((staged / "requirements.lock").read_text().split())
    assert cli.run("serve", staged, "--json").json["state"] == "ready"

    response = (
        request_embeddings(cli, input=[text for pair in SIMILAR_PAIRS for text in pair]).raise_for_status().json()
    )
    vectors = [item["embedding"] for item in response["data"]]
    assert [(len(vector), round(compute_dot_product(vector, vector), 4)) for vector in vectors] == [(384, 1)] * 6
    scores = {
        (row, column): compute_dot_product(vectors[row], vectors[column]) for row in range(6) for column in range(row)
    }
    similar = [score for (row, column), score in scores.items() if row // 2 == column // 2]
    unrelated = [score for (row, column), score in scores.items() if row // 2 != column // 2]
    assert min(similar) > max(unrelated) + 0.1

    encoded = request_embeddings(cli, input=SIMILAR_PAIRS[0][0], encoding_format="base64").json()["data"][0][
        "embedding"
    ]
    assert struct.unpack("<384f", base64.b64decode(encoded)) == pytest.approx(vectors[0], abs=1e-6)
    assert request_embeddings(cli, input="word " * 1000).json()["usage"]["prompt_tokens"] == 256
    assert [
        request_embeddings(cli, input=invalid_input).status_code for invalid_input in (None, [], [1], {"a": "b"})
    ] == [400] * 4

    (example,) = cli.run("curl", "--example", "embed").json["data"]
    assert example["embedding"] == pytest.approx(vectors[2], abs=1e-6)
    report = cli.run("qualify", staged, "--json").json
    passed = " ".join(check["name"] for check in report["checks"] if check["outcome"] == "passed")
    assert report["qualified"]
    assert all(example["name"] in passed for example in RECIPE["extensions"]["examples"])
    assert [server["killed"] for server in cli.run("stop", "--json").json] == [False]
