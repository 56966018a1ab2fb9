"""Evaluation results are stored in a staged package, and persist across pushes, pulls and rebuilds."""

import json
import re
from hashlib import sha256

import pytest
from support.authors import Author
from support.manifests import MANIFEST
from support.model_server import AS_VLLM
from support.registry import LOGIN, Registry

SWEEP_OPTIONS = ("--isl", "40", "--osl", "4")


@pytest.fixture
def staged(cli):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    return cli.stage(top=AS_VLLM, shape="containerd").directory


def read_repo_files(cli, repo):
    return {path: blob.file.read_bytes() for path, blob in cli.hub.ensure_repo(repo).list_files().items()}


def list_evidence_files(directory):
    return {str(file.relative_to(directory)) for file in directory.glob("evidence/*/*/*")}


def get_results(cli, target):
    return {result.pop("profile"): result for result in cli.run("info", target, "--json").json["results"]}


def test_results_are_kept_published_pulled_and_verified(cli, staged):
    cli.run("serve", staged)
    cli.run("qualify", staged)
    cli.run("bench", staged, *SWEEP_OPTIONS, "--users", "2")
    cli.run("push", staged)
    cli.run("bench", staged, *SWEEP_OPTIONS, "--users", "1")
    assert list(cli.cwd.iterdir()) == []
    output = cli.run("info", cli.name).out
    assert re.search(r"p150x4 +qualified: 13 of 13 checks passed +measured: 2 rows", output)
    assert re.search(r"p150 +not checked +not measured", output)

    cli.hub.ensure_repo(cli.id).commit({"evidence/mine.txt": "by hand"})
    cli.run("push", staged)
    published = read_repo_files(cli, cli.id)
    assert {path for path in published if path.startswith("evidence/")} == list_evidence_files(staged) | {
        "evidence/mine.txt"
    }
    assert set(re.findall(r"\((evidence/[^)]+)\)", published["README.md"].decode())) == list_evidence_files(staged)

    cli.create_home()
    cli.run("pull", cli.id)
    (log,) = staged.glob("evidence/*/*/server.log")
    (stored_blob,) = cli.home.rglob(sha256(log.read_bytes()).hexdigest())
    stored_blob.write_bytes(log.read_bytes().swapcase())
    assert "server.log is corrupt" in cli.run("verify", cli.id, "--repair").out

    log.write_bytes(log.read_bytes().swapcase())
    for command in (("verify", staged), ("verify", log.parent), ("push", staged)):
        assert "server.log is corrupt" in cli.run_expecting_failure(*command).err


def test_results_survive_mirrors_and_an_edit_before_a_push_makes_them_stale(cli, staged):
    cli.run("qualify", staged)
    with Registry(cli.directory / "registry", "password") as registry:
        (cli.directory / "config.json").write_text(json.dumps({"auths": {registry.host: {"auth": LOGIN}}}))
        cli.env["DOCKER_CONFIG"] = str(cli.directory)
        mirror = f"oci://{registry.host}/{cli.id}:v1"
        cli.run("push", staged, "--repo", mirror)
        cli.create_home()
        cli.run("pull", mirror)
    copy_id = f"{cli.id}-copy"
    cli.run("push", cli.name, "--repo", copy_id)
    assert get_results(cli, copy_id)["p150x4"] == {"qualified": True, "qualify": {"stale": []}, "bench": None}
    assert all(
        read_repo_files(cli, copy_id)[path] == (staged / path).read_bytes() for path in list_evidence_files(staged)
    )

    (staged / MANIFEST).write_text((staged / MANIFEST).read_text().replace('"block_size": 64', '"block_size": 32'))
    cli.run("push", staged)
    assert b"| p150x4 | stale: the profile has changed |" in read_repo_files(cli, cli.id)["README.md"]


@pytest.mark.parametrize("setting", ["A=b", "A"], ids=["plain", "secret"])
def test_results_of_a_server_with_overrides_are_not_stored_in_the_package(cli, staged, setting):
    cli.run("serve", staged, "--env", setting, env={"A": "b"})
    assert "does not keep this result" in cli.run("qualify", staged).err
    assert not list_evidence_files(staged)
    assert len(list(cli.cwd.glob("*-evidence-*/report.json"))) == 1


def test_rebuild_keeps_results_and_marks_them_stale_while_the_image_differs(cli, base_image):
    author = Author(cli, base_image)
    author.package()
    cli.run_expecting_failure("qualify", author.staged)
    evidence_files = list_evidence_files(author.staged)
    code = author.code.read_text()
    for text, stale in ((code, []), ("CHANGED = 1\n", ["the image has changed"]), (code, [])):
        author.code.write_text(text)
        assert ("is stale" in author.package().err) == bool(stale)
        assert [result["qualify"] for result in get_results(cli, author.staged).values()] == [{"stale": stale}]
        assert ("stale: " in (author.staged / "README.md").read_text()) == bool(stale)
        assert list_evidence_files(author.staged) == evidence_files != set()
    (author.staged / min(evidence_files)).unlink()
    assert "is dropped" in author.package().err
    assert "measurements" not in author.manifest["extensions"]


def test_sweep_continues_on_an_equivalent_device_and_is_included_in_archives(cli, staged):
    for device, users in (("0", "1"), ("1", "2")):
        cli.run("serve", staged, "--profile", "p150", "--device-id", device)
        cli.run("bench", staged, "--profile", "p150", *SWEEP_OPTIONS, "--users", users)
        cli.run("stop")
    cli.run("save", staged, "-o", "it.tar")
    cli.create_home()
    cli.run("load", "it.tar")
    cli.run("push", cli.id, "--repo", cli.id)
    (sweep,) = json.loads(read_repo_files(cli, cli.id)[MANIFEST])["extensions"]["measurements"]
    assert [row["users"] for row in sweep["rows"]] == [1, 2]
    assert list_evidence_files(staged) <= set(read_repo_files(cli, cli.id))
