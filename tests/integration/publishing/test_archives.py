import hashlib
import io
import json
import random
import shutil
import tarfile
from pathlib import Path

import pytest
from support.manifests import make_weights_entry
from support.pulls import SHARD, compute_sha256, flip_byte, get_blob_path, get_hf_cache, pull_package, read_files

from ttmodel.errors import Error
from ttmodel.remotes import archive

CONTENTS_FILE = "tt-model-archive.json"
FORMAT_1_ARCHIVE = Path(__file__).with_name("format_1.tar")


def reset_machine_offline(cli):
    cli.hub.stop()
    for tag in cli.list_images():
        cli.engine.api.remove_image(tag)
    cli.create_home()


def list_home_files(cli):
    return [path for path in cli.home.rglob("*") if not path.is_dir() and path.suffix != ".lock"]


def rewrite_archive(path, edit=lambda contents: None, extra_members=()):
    """Write a copy of the archive at `path` with `edit` and `extra_members` applied, and a valid checksum."""
    with tarfile.open(path) as original:
        members = [(member, original.extractfile(member).read() if member.isfile() else b"") for member in original]
    members.pop()  # The seal is recomputed below.
    contents = json.loads(members.pop(0)[1])
    edit(contents)
    tampered_path = path.with_name("forged.tar")
    listing = json.dumps(contents).encode()
    parts = []
    checksum = hashlib.sha256()
    for member, data in ((create_tar_header(CONTENTS_FILE, len(listing)), listing), *members, *extra_members):
        header = member.tobuf(tarfile.PAX_FORMAT)
        padding = bytes(-len(data) % 512)
        checksum.update(header + (b"" if member.name.startswith(("image/", "weights/")) else data) + padding)
        parts += [header, data, padding]
    seal_header = create_tar_header("seal.sha256", 65).tobuf(tarfile.PAX_FORMAT)
    checksum.update(seal_header)
    tampered_path.write_bytes(
        b"".join([*parts, seal_header, f"{checksum.hexdigest()}\n".encode().ljust(3 * 512, b"\0")])
    )
    return tampered_path


def create_tar_header(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    return member


def create_empty_member(name, member_type=tarfile.REGTYPE, link_target=""):
    header = tarfile.TarInfo(name)
    header.type = member_type
    header.linkname = link_target
    return header, b""


@pytest.mark.smoke
def test_package_is_transferred_offline_through_a_pipe_with_all_dependencies(cli):
    extra_repo = cli.hub.ensure_repo("lab/extra")
    pin = extra_repo.commit({"a.txt": "same", "b/a.txt": "same", "empty": ""})
    side_file = {"path": "/data/words", "digest": f"sha256:{compute_sha256(b'words')}", "size": 5}
    extra_fields = {
        "auxiliary_weights": [make_weights_entry(extra_repo.id, None)],
        "extensions": {"side_files": [side_file]},
    }
    staged = cli.stage(shape="containerd", edit=lambda manifest: manifest.update(extra_fields))
    staged.image.get_blob_path(side_file["digest"]).write_bytes(b"words")
    cli.run("-c", f"tt-model save {staged.directory} -o - --with-weights | cat > it.tar", program="sh")
    with tarfile.open(cli.cwd / "it.tar") as tar_file:
        assert all(member.isfile() for member in tar_file)
    shutil.rmtree(staged.directory)
    reset_machine_offline(cli)

    assert f"Loaded {cli.id}" in cli.run("-c", "cat it.tar | tt-model load -", program="sh").out
    cli.run("serve", cli.id)
    snapshots = "/hf/hub/models--{}/snapshots/{}"
    shard = f"{snapshots.format(cli.weights.id.replace('/', '--'), cli.weights.pin)}/{SHARD}"
    assert cli.inspect(shard)["sha256"] == compute_sha256(cli.weights.files[SHARD])
    assert cli.inspect(f"{snapshots.format('lab--extra', pin)}/b/a.txt")["sha256"] == compute_sha256(b"same")
    assert cli.inspect("/data/words")["sha256"] == compute_sha256(b"words")
    cli.run("verify")
    cli.run("stop")
    cli.run("rm", cli.id, "--include-weights")
    assert not list(get_hf_cache(cli).glob("models--*"))


def test_a_load_updates_repairs_and_can_be_rolled_back(cli):
    commits = []
    for version in (1, 2):
        package = cli.publish(version=version)
        commits.append(package.commit)
        cli.run("pull", cli.id, "--with-weights")
        cli.run("save", "-o", f"{version}.tar", *["--with-weights"] * (version == 1))
    reset_machine_offline(cli)
    cli.run("load", "1.tar")
    updated = cli.run("load", "2.tar", "--json").json
    assert (updated["revision"], updated["weights"]) == (commits[1], "present")
    assert updated["changes"]
    assert cli.run("rollback", "--json").json["revision"] == commits[0]

    for corrupt_path in (cli.snapshot / SHARD, get_blob_path(cli, package.image.layers[0])):
        flip_byte(corrupt_path)
        assert "verify --repair" in cli.run_expecting_failure("save", "-o", "bad.tar", "--with-weights").err
    assert not list(cli.cwd.glob("bad*"))
    cli.run("load", "1.tar")
    cli.run("verify")

    (cli.snapshot / "config.json").unlink()
    (cli.snapshot / "config.json").write_text("my own")
    assert "differs" in cli.run_expecting_failure("load", "1.tar").err
    assert (cli.snapshot / "config.json").read_text() == "my own"


def test_corrupt_or_tampered_archive_installs_nothing(cli):
    cli.publish()
    cli.run("serve", cli.id)
    cli.run("stop")
    (key,) = cli.run("save", "-o", "it.tar", "--with-weights", "--with-cache", "--json").json["caches"]
    reset_machine_offline(cli)
    archive_path = cli.cwd / "it.tar"
    cache = f"caches/{key}/cache"

    def assert_load_fails(path):
        message = cli.run_expecting_failure("load", path, "--with-cache").err
        assert not list_home_files(cli)
        assert not cli.list_images()
        return message

    data = archive_path.read_bytes()
    for end in (0, len(data) // 2, len(data) - 1):
        (cli.cwd / "cut.tar").write_bytes(data[:end])
        assert ("ends early" if end else "not an archive") in assert_load_fails("cut.tar")
    for offset in (700, len(data) // 2, data.index(cli.weights.files[SHARD]) + 9):
        (cli.cwd / "flipped.tar").write_bytes(data)
        flip_byte(cli.cwd / "flipped.tar", offset)
        assert_load_fails("flipped.tar")
    for unsafe_members in (
        [create_empty_member("../outside")],
        [create_empty_member(f"{cache}/../../../../outside")],
        [create_empty_member(f"{cache}/link", tarfile.SYMTYPE, str(cli.cwd))],
        [create_empty_member(f"{cache}/link", tarfile.SYMTYPE, "/opt"), create_empty_member(f"{cache}/link/outside")],
        [create_empty_member(f"{cache}/hard", tarfile.LNKTYPE, "/etc/passwd")],
        [create_empty_member(f"caches/{key}/tensors", tarfile.SYMTYPE, "/opt")],
    ):
        assert unsafe_members[-1][0].name in assert_load_fails(
            rewrite_archive(archive_path, extra_members=unsafe_members)
        )
    assert "outside" in assert_load_fails(
        rewrite_archive(
            archive_path, lambda contents: contents["package"]["weights"][0]["files"][0].update(path="../x")
        )
    )
    assert "name" in assert_load_fails(
        rewrite_archive(archive_path, lambda contents: contents["package"].update(id="../../x"))
    )
    assert "Upgrade" in assert_load_fails(rewrite_archive(archive_path, lambda contents: contents.update(format=4)))
    assert "disk space" in assert_load_fails(
        rewrite_archive(archive_path, lambda contents: contents["caches"][0].update(bytes=10**15))
    )
    cli.run("load", rewrite_archive(archive_path), "--with-cache")


def test_prune_removes_the_files_of_a_killed_load(cli):
    cli.publish()
    cli.run("save", cli.id, "-o", "it.tar", "--with-weights")
    reset_machine_offline(cli)
    assert cli.start("load", "it.tar", die_at=("os.rename", "_blobs")).wait().code < 0
    assert cli.run("list", "--json").json == []
    assert list_home_files(cli)
    cli.run("cache", "prune")
    assert not list_home_files(cli)


@pytest.mark.slow
def test_modified_or_truncated_archive_is_detected():
    data = FORMAT_1_ARCHIVE.read_bytes()

    def is_valid_archive(candidate):
        try:
            archive.ArchiveSource(io.BytesIO(candidate), "it").finish()
        except Error:
            return False
        return True

    rng = random.Random(1)
    assert is_valid_archive(data)
    assert not is_valid_archive(data + b"x")
    for offset in (*rng.sample(range(len(data)), 400), *range(len(data) - 2100, len(data), 13), len(data) - 1):
        assert not is_valid_archive(data[:offset])
        assert not is_valid_archive(data[:offset] + bytes([data[offset] ^ rng.randrange(1, 256)]) + data[offset + 1 :])


def test_an_archive_of_format_1_loads(cli):
    loaded = cli.run("load", FORMAT_1_ARCHIVE, "--with-cache", "--json").json
    try:
        assert (loaded["id"], loaded["weights"]) == ("acme/format-one", "present")
        (cache,) = cli.run("cache", "list", "--json").json
        assert cache["warm"]
        assert Path(cache["path"], "cache/kernel").read_text() == "compiled"
        cli.run("verify")
    finally:
        cli.run("rm", loaded["id"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["save", "-o", "-", "--json"], "--json"),
        (["load", "absent.tar"], "absent.tar"),
        (["load", "packed"], "gzip -d"),
        (["cache", "import", FORMAT_1_ARCHIVE], "load --with-cache"),
    ],
)
def test_usage_errors_are_explained(cli, arguments, message):
    (cli.cwd / "packed").write_bytes(b"\x1f\x8b" + bytes(600))
    assert message in cli.run_expecting_failure(*arguments).err


def test_the_next_pull_checks_the_revision_that_an_archive_claims(cli):
    head = cli.publish()
    cli.run("save", cli.stage(version=2).directory, "-o", "it.tar")
    cli.create_home()
    cli.run(
        "load", rewrite_archive(cli.cwd / "it.tar", lambda contents: contents["package"].update(revision=head.commit))
    )
    assert cli.run("pull", cli.id, "--json").json["image"] == head.image.tag


def test_the_next_pull_checks_the_weights_that_an_archive_lists(cli):
    cli.publish()
    cli.run("save", cli.id, "-o", "it.tar")
    cli.create_home()
    cli.run(
        "load", rewrite_archive(cli.cwd / "it.tar", lambda contents: contents["package"]["weights"][0]["files"].pop())
    )
    pull_package(cli)
    assert read_files(cli.snapshot) == cli.weights.files


def test_save_removes_stale_temporary_files_but_not_those_in_use(cli):
    cli.publish()
    cli.run("pull", cli.id)
    assert cli.start("save", "-o", "a.tar", die_at=("os.rename", "a.tar")).wait().code < 0
    (temporary_file,) = cli.cwd.iterdir()
    with archive.open_archive_destination(cli.cwd / "running.tar", b"{}"):
        cli.run("save", "-o", "b.tar")
    assert not temporary_file.exists()
    assert sorted(path.name for path in cli.cwd.iterdir()) == ["b.tar", "running.tar"]


@pytest.mark.parametrize(("size", "message"), [(15_900_000, "problems"), (60_000_000, "16 MB")])
def test_oversized_contents_file_is_rejected_within_one_gigabyte_of_memory(cli, size, message):
    data = b'{"format": 1, "package": null, "caches": [' + b"{}," * (size // 3) + b"{}]}"
    with tarfile.open(cli.cwd / "huge.tar", "w") as tar_file:
        tar_file.addfile(create_tar_header(CONTENTS_FILE, len(data)), io.BytesIO(data))
    assert message in cli.run_expecting_failure("-c", "ulimit -v 1000000; tt-model load huge.tar", program="sh").err
