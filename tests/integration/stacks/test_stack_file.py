from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.manifests import MANIFEST

from ttmodel.errors import Error
from ttmodel.packages.targets import NameTarget, StagedTarget, parse_target
from ttmodel.stacks.spec.lockfile import LockEntry
from ttmodel.stacks.spec.reader import ModelSpec
from ttmodel.stacks.stack_file import locate_stack_file, read_stack_file
from ttmodel.utils import resources

MODELS_YAML = "models: {chat: {package: acme/tiny}}\n"
LOCK_ENTRIES = {"acme/tiny": LockEntry("1" * 40, {})}


def write_file(path, text=MODELS_YAML):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_paths_are_relative_to_the_resolved_directory_of_the_file(tmp_path, monkeypatch):
    directory = write_file(tmp_path / "my lab/tt-stack.yaml", MODELS_YAML + "api_keys: keys.txt").parent
    for staged in (directory / "build/tiny", tmp_path / "acme/tiny"):
        write_file(staged / MANIFEST)
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    file = read_stack_file(Path("link"))
    assert file.path == directory / "tt-stack.yaml"
    assert file.stack.name == "my-lab"
    assert file.keys_path == directory / "keys.txt"
    targets = [file.get_target(ModelSpec("m", package)) for package in ("./x", "build/tiny", "~/x", "acme/tiny")]
    assert [target.text for target in targets] == [
        f"{directory}/x",
        f"{directory}/build/tiny",
        f"{tmp_path}/home/x",
        "acme/tiny",
    ]
    assert isinstance(parse_target("acme/tiny"), StagedTarget)
    assert isinstance(targets[-1], NameTarget)
    assert locate_stack_file(None) == tmp_path / "tt-stack.yaml"
    with pytest.raises(Error, match="There is no stack file"):
        read_stack_file(None)


def test_stacks_in_a_directory_share_a_lock_rewritten_only_on_change(tmp_path):
    files = [read_stack_file(write_file(tmp_path / f"{number}.yaml")) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: file.write_lock(LOCK_ENTRIES), files))
    assert [file.read_lock() for file in files] == [LOCK_ENTRIES] * 8
    lock = tmp_path / "tt-stack.lock"
    crlf_content = lock.read_bytes().replace(b"\n", b"\r\n")
    lock.write_bytes(crlf_content)
    files[0].write_lock(LOCK_ENTRIES | {str(tmp_path / "staged"): LOCK_ENTRIES["acme/tiny"]})
    assert lock.read_bytes() == crlf_content
    files[0].write_lock({})
    assert (files[0].read_lock(), files[1].read_lock()) == ({}, LOCK_ENTRIES)
    assert len(list(tmp_path.iterdir())) == 9


@pytest.mark.smoke
def test_validate_detects_a_stack_file_by_name_or_content(cli):
    write_file(cli.cwd / "tt-stack.yaml")
    assert cli.run("validate").out == "tt-stack.yaml is valid\n"
    write_file(
        cli.cwd / "tt-model.yaml",
        (resources.get_resource_directory("packages") / resources.DEFAULT_STARTER / "tt-model.yaml").read_text(),
    )
    write_file(cli.cwd / "lab.yaml", "models:\n  chat: {package: a/b, replcas: 2}\n")
    write_file(cli.cwd / "tt-stack-2.yaml", "modles: {}\n")
    result = cli.run_expecting_failure("validate", ".", "lab.yaml", "tt-stack-2.yaml", "--json")
    assert {tuple(report) for report in result.json} == {("file", "valid", "problems", "warnings")}
    assert {
        report["file"]: [(problem["line"], problem["field"]) for problem in report["problems"]]
        for report in result.json
    } == {
        "tt-model.yaml": [],
        "tt-stack.yaml": [],
        "lab.yaml": [(2, "models.chat.replcas")],
        "tt-stack-2.yaml": [(1, "modles")],
    }
    assert "2 of 4 files" in result.err
    assert "Fix the stack file" in result.err
