import itertools
import random

import pytest
import yaml
from support.hub import collect_files
from support.hub_routes import HubHttpError
from support.manifests import MANIFEST
from support.pulls import compute_sha256

CARD = {"performance": "Fast enough.", "limitations": "Says one thing."}


@pytest.fixture
def cli(cli):
    cli.env |= {"HF_TOKEN": cli.hub.create_token(), "HF_HUB_DISABLE_XET": "1"}
    return cli


def stage_package(cli, version=1, card=CARD, **options):
    """Stage a package with three large layers, of which the top one depends on `version`."""
    layers = [{f"/{seed}": random.Random(seed).randbytes(1_100_000)} for seed in ("a", "b", version)]
    staged = cli.stage(
        version=version, layers=layers, edit=lambda manifest: manifest["container"].update(card=card), **options
    )
    (staged.directory / "README.md").write_text(
        f"---\nlicense: mit\ntags: [tt-model-container]\n---\n`tt-model serve {cli.id}`\n"
    )
    return staged


def read_repo_files(cli, repo=None):
    return {path: blob.file.read_bytes() for path, blob in cli.hub.ensure_repo(repo or cli.id).list_files().items()}


def read_front_matter(cli):
    return yaml.safe_load(read_repo_files(cli)["README.md"].split(b"---")[1])


def list_uploads(cli):
    return [request for request in cli.hub.requests if request.path.startswith("/upload/") and request.status == 200]


def get_served_digest(cli, target):
    cli.create_home()
    for tag in cli.list_images():
        cli.engine.api.remove_image(tag)
    cli.run("serve", target, "--profile", "p150")
    version = cli.inspect("/etc/version")["sha256"]
    cli.run("stop", target)
    return version


@pytest.mark.smoke
def test_push_is_one_private_commit_and_updates_touch_only_package_files(cli):
    first = stage_package(cli)
    (first.directory / ".env").write_text("SECRET=1")
    (first.directory / "code/old.py").write_text("gone = True")
    pushed = cli.run("push", first.directory, "--json").json
    repo = cli.hub.ensure_repo(cli.id)
    assert repo.private
    assert len(repo.commits) == 2
    assert pushed["revision"] == repo.resolve("main")
    assert ".env" not in read_repo_files(cli)
    assert cli.run("push", first.directory, "--json").json == pushed | {"bytes_sent": 0}

    repo.commit({"bfp8/weights.bin": b"keep"})
    second = stage_package(cli, 2)
    cli.hub.reset_log()
    cli.run("push", second.directory)
    assert len(list_uploads(cli)) == 1
    staged = {str(path.relative_to(second.directory)) for path in second.directory.rglob("*") if path.is_file()}
    assert set(read_repo_files(cli)) == staged | {".gitattributes", "bfp8/weights.bin"}
    assert get_served_digest(cli, cli.id) == compute_sha256(b"2")


def test_push_killed_at_any_request_leaves_the_published_version_valid(cli):
    def make_kill_hook(number):
        request_counter = itertools.count(1)

        def count_request(request):
            if next(request_counter) == number:
                process.kill()
                raise HubHttpError(500, "The client is gone")

        return count_request

    cli.run("push", stage_package(cli).directory)
    before = read_repo_files(cli)
    for number in itertools.count(1):
        update = stage_package(cli, f"2.{number}")
        cli.hub.on_write = make_kill_hook(number)
        process = cli.start("push", update.directory)
        if process.wait().code == 0:
            break
        assert process.wait().code < 0
        assert read_repo_files(cli) == before
    assert number > 4
    assert read_repo_files(cli)[MANIFEST] == (update.directory / MANIFEST).read_bytes()


@pytest.mark.smoke
def test_resumed_push_uploads_no_blob_again(cli):
    def reject_commit(request):
        if "/commit/" in request.path:
            raise HubHttpError(400, "Not now")

    staged = stage_package(cli)
    cli.hub.on_write = reject_commit
    assert "Not now" in cli.run_expecting_failure("push", staged.directory).err
    upload_count = len(list_uploads(cli))
    cli.hub.on_write = None
    cli.run("push", staged.directory)
    assert len(list_uploads(cli)) == upload_count >= 3


def test_expired_token_is_renewed_and_no_blob_is_uploaded_twice(cli):
    old_token = cli.env.pop("HF_TOKEN")
    new_token = cli.hub.create_token()
    cli.run("login", "--token", old_token)

    def replace_token(request):
        if len(list_uploads(cli)) == 2 and cli.hub.users.pop(old_token, None):
            cli.hub.ensure_repo(cli.id).allowed.add(new_token)
            (cli.home / "new-token").write_text(new_token)
            (cli.home / "new-token").replace(cli.home / ".cache/huggingface/token")

    cli.hub.on_write = replace_token
    cli.run("push", stage_package(cli).directory)
    assert 401 in [request.status for request in cli.hub.requests if request.method == "POST"]
    assert len({request.path for request in list_uploads(cli)}) == len(list_uploads(cli))
    assert MANIFEST in read_repo_files(cli)


def test_catalog_listing_requires_a_complete_card_and_persists_across_pushes(cli):
    assert (
        "limitations"
        in cli.run_expecting_failure(
            "push", stage_package(cli, card={"performance": "Fast."}).directory, "--publish"
        ).err
    )
    assert cli.id.lower() not in cli.hub.repos
    cli.run("push", stage_package(cli).directory)
    assert cli.run("search", "--catalog", "--json").json == []

    assert "now public" in cli.run("publish", cli.id).err
    assert read_front_matter(cli) == {"license": "mit", "tags": ["tt-model-catalog", "tt-model-container"]}
    cli.run("push", stage_package(cli, 2).directory)
    (search_result,) = cli.run("search", cli.name, "--catalog", "--json").json
    assert search_result == {
        "id": cli.id,
        "private": False,
        "downloads": 0,
        "last_modified": "2026-01-01T00:00:00.000Z",
    }
    assert cli.run("search", "--arch", "gaudi2", "--json").json == []
    assert "performance" in cli.run_expecting_failure("push", stage_package(cli, 3, card=None).directory).err

    cli.run("unpublish", cli.id)
    assert read_front_matter(cli)["tags"] == ["tt-model-container"]
    assert not cli.hub.ensure_repo(cli.id).private
    cli.run("push", stage_package(cli, 2).directory, "--publish")
    assert "leaves the catalog" in cli.run("push", stage_package(cli, 2).directory, "--private").err
    assert read_front_matter(cli)["tags"] == ["tt-model-container"]
    assert cli.hub.ensure_repo(cli.id).private


def test_installed_package_is_mirrored_and_the_source_repo_keeps_its_code(cli):
    cli.run("push", stage_package(cli, shape="containerd").directory)
    cli.run("pull", cli.id)
    assert "--repo" in cli.run_expecting_failure("push", cli.id).err
    mirror = f"mirror/{cli.name}"
    cli.run("push", cli.id, "--repo", mirror)
    assert f"tt-model serve {mirror}".encode() in read_repo_files(cli, mirror)["README.md"]
    assert read_repo_files(cli, mirror)[MANIFEST] == read_repo_files(cli)[MANIFEST]
    cli.run("push", cli.id, "--repo", cli.id)
    assert "code/model.py" in read_repo_files(cli)
    assert get_served_digest(cli, mirror) == compute_sha256(b"1")


def test_invalid_package_is_rejected_and_nothing_is_committed(cli):
    staged = stage_package(cli)
    assert "login" in cli.run_expecting_failure("push", staged.directory, env={"HF_TOKEN": ""}).err
    assert "HF_TOKEN" in cli.run_expecting_failure("push", staged.directory, env={"HF_TOKEN": "hf_unknown"}).err
    assert cli.run_expecting_failure("push", staged.directory, "--publish", "--private").code == 2
    assert cli.run_expecting_failure("push", staged.directory, "--repo", f"{cli.id}@main").code == 2

    (staged.directory / "code/key").symlink_to(cli.home)
    assert "is a link" in cli.run_expecting_failure("push", staged.directory).err
    (staged.directory / "code/key").unlink()
    (staged.directory / "README.md").write_text("---\nlicense: MIT\n---\n")
    assert "license" in cli.run_expecting_failure("push", staged.directory).err
    (staged.directory / "README.md").write_text("# Valid")
    (staged.directory / "code/.cache").mkdir()
    (staged.directory / "code/.cache/lock").touch()
    assert "code/.cache/lock" in cli.run_expecting_failure("push", staged.directory).err
    assert cli.id not in cli.hub.repos
    assert not list_uploads(cli)
    (staged.directory / "code/.cache/lock").unlink()
    layer = staged.image.get_blob_path(staged.image.layers[-2])
    reversed_bytes = layer.read_bytes()[::-1]
    layer.unlink()
    assert "missing" in cli.run_expecting_failure("push", staged.directory).err
    layer.write_bytes(reversed_bytes)
    assert "corrupt" in cli.run_expecting_failure("push", staged.directory).err
    assert set(read_repo_files(cli)) == {".gitattributes"}


def test_only_a_package_is_published(cli):
    weights = cli.hub.ensure_repo("acme/weights", private=True, allowed=[cli.env["HF_TOKEN"]])
    weights.commit({"model.safetensors": b"secret"})
    assert "not a package" in cli.run_expecting_failure("publish", weights.id).err
    assert weights.private
    assert len(weights.commits) == 1


def test_push_lists_the_files_it_replaces_in_a_non_package_repo(cli):
    cli.hub.ensure_repo(cli.id, allowed=[cli.env["HF_TOKEN"]]).commit({"README.md": "mine", "code/a.py": "", "b": ""})
    assert "replaces README.md, code/a.py;" in cli.run("push", stage_package(cli).directory).err
    assert "replaces" not in cli.run("push", stage_package(cli, 2).directory).err


def test_push_ignores_gitignore_and_fails_if_the_commit_lacks_a_file(cli):
    repo = cli.hub.ensure_repo(cli.id, allowed=[cli.env["HF_TOKEN"]])
    repo.commit({".gitignore": "image/\ncode/\n"})
    staged = stage_package(cli)
    cli.run("push", staged.directory)
    assert set(read_repo_files(cli)) == {".gitignore", *collect_files(staged.directory)}
    cli.hub.after_commit = lambda repo: repo.commits[repo.resolve("main")].pop("image/index.json")
    result = cli.run_expecting_failure("push", stage_package(cli, 2).directory)
    assert "image/index.json" in result.err
    assert "Pushed" not in result.out


def test_public_push_needs_no_private_quota_and_tolerates_a_commit_timeout(cli):
    def raise_timeout(repo):
        raise HubHttpError(504, "Gateway Time-out")

    cli.hub.private_quota = False
    staged = stage_package(cli)
    assert "--public" in cli.run_expecting_failure("push", staged.directory, "--repo", f"{cli.id}-private").err
    cli.hub.after_commit = raise_timeout
    assert cli.run("push", staged.directory, "--public", "--json").json["revision"] == cli.hub.ensure_repo(
        cli.id
    ).resolve("main")


def test_large_code_directory_is_committed_before_the_manifest(cli):
    staged = stage_package(cli)
    for number in range(600):
        (staged.directory / f"code/{number}.py").write_text(str(number))
    cli.run("push", staged.directory, env={"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    commits = list(cli.hub.ensure_repo(cli.id).commits.values())
    assert [MANIFEST in commit for commit in commits] == [False, False, False, True]
    assert set(commits[-1]) == {".gitattributes", *collect_files(staged.directory)}


def test_card_encoding_and_size_are_validated_before_publishing(cli):
    staged = stage_package(cli)
    text = "---\nlanguage: no\nversion: 1.10\ntags: [tt-model-container]\n---\n# Café\n"
    card = staged.directory / "README.md"
    aliases = "".join(f"a{level}: &a{level} [{', '.join([f'*a{level - 1}'] * 10)}]\n" for level in range(1, 10))
    for data, message in (
        (text.encode("cp1252"), "README.md is not valid UTF-8"),
        (text.encode() + bytes(1_000_000), "larger than 1 MB"),
        (f"---\na0: &a0 [x]\n{aliases}tags: [*a9]\n---\n".encode(), "aliases"),
    ):
        card.write_bytes(data)
        assert message in cli.run_expecting_failure("push", staged.directory).err
    card.write_text(text, "utf-16")
    cli.run("push", staged.directory, "--publish")
    published = read_repo_files(cli)["README.md"].decode()
    assert published.startswith("---\nlanguage: no\nversion: 1.10\n")
    assert published.endswith("---\n# Café\n")


def test_failed_xet_upload_falls_back_to_lfs(cli):
    """The loopback Hub does not support Xet."""
    del cli.env["HF_HUB_DISABLE_XET"]
    cli.env |= {"HF_XET_DATA_DEFAULT_CAS_ENDPOINT": cli.hub.url, "HF_XET_TELEMETRY_ENABLED": "0"}
    assert "falls back to LFS" in cli.run("push", stage_package(cli).directory).err
    assert MANIFEST in read_repo_files(cli)
    assert len(list_uploads(cli)) >= 3


def test_tls_error_of_the_storage_host_is_reported(cli):
    cli.hub.cdn_url = cli.hub.cdn_url.replace("http:", "https:")
    assert "localhost does not respond with TLS" in cli.run_expecting_failure("push", stage_package(cli).directory).err
