from pathlib import Path

import pytest

from ttmodel.client import Client
from ttmodel.errors import InvalidFileError, UsageError
from ttmodel.manifest.model import MANIFEST_FILE
from ttmodel.manifest.reference import Reference
from ttmodel.packages.targets import (
    ArchiveTarget,
    NameTarget,
    RecipeTarget,
    StagedTarget,
    UnknownPathTarget,
    parse_target,
    require_package_target,
)
from ttmodel.remotes.archive_reader import CONTENTS_MEMBER
from ttmodel.utils.resources import DEFAULT_STARTER


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def create_file(path, content=""):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tiny", Reference("tiny")),
        ("build/tiny", Reference("build/tiny")),
        ("acme/tiny@v1", Reference("acme/tiny", "v1")),
        ("acme/tiny:Q4_K_M", Reference("acme/tiny", quantisation="Q4_K_M")),
        ("oci://registry.test/acme/tiny:1", Reference("oci://registry.test/acme/tiny", "1")),
        ("https://huggingface.co/acme/tiny/blob/v1/config.json", Reference("acme/tiny", "v1")),
    ],
)
def test_name_without_a_file_is_a_name_target(text, expected):
    assert parse_target(text) == NameTarget(text, expected)


@pytest.mark.parametrize("text", ["", "not a name", "a/b/c"])
def test_invalid_name_without_a_file_is_rejected(text):
    with pytest.raises(UsageError):
        parse_target(text)


@pytest.mark.parametrize(
    ("text", "file", "expected_type"),
    [
        ("build/tiny", f"build/tiny/{MANIFEST_FILE}", StagedTarget),
        ("my build", f"my build/{MANIFEST_FILE}", StagedTarget),
        ("other.json", "other.json", StagedTarget),
        ("acme/tiny", "acme/tiny", StagedTarget),
        ("tiny", "tiny", NameTarget),
        ("tiny", "tiny/README.md", NameTarget),
        ("tiny.yaml", "tiny.yaml", RecipeTarget),
        ("./tiny", "tiny/tt-model.yaml", RecipeTarget),
        ("my recipe", "my recipe/tt-model.yaml", RecipeTarget),
        ("tiny.tar", "tiny.tar", ArchiveTarget),
        ("tiny/", "tiny/README.md", UnknownPathTarget),
        ("./missing", "other", UnknownPathTarget),
    ],
)
def test_files_determine_the_target_type(text, file, expected_type):
    create_file(file)
    assert type(parse_target(text)) is expected_type


@pytest.mark.parametrize(
    ("text", "expected_error"), [("tiny.yaml", UsageError), ("tiny.tar", UsageError), ("./missing", InvalidFileError)]
)
def test_path_without_a_manifest_is_not_a_package(text, expected_error):
    create_file("tiny.yaml")
    create_file("tiny.tar")
    with pytest.raises(expected_error):
        require_package_target(parse_target(text))


def test_archive_with_a_short_name_is_a_name_where_a_package_is_required():
    create_file("tiny", CONTENTS_MEMBER)
    target = parse_target("tiny")
    assert isinstance(target, ArchiveTarget)
    assert require_package_target(target) == NameTarget.from_id("tiny")


def test_relative_path_starts_at_base_directory(tmp_path):
    base_directory = tmp_path / "stack"
    create_file(base_directory / "build/tiny" / MANIFEST_FILE)
    create_file(Path("acme/tiny") / MANIFEST_FILE)
    staged_target = parse_target("build/tiny", base_directory=base_directory)
    assert staged_target == StagedTarget.from_path(base_directory / "build/tiny" / MANIFEST_FILE)
    assert parse_target("acme/tiny", base_directory=base_directory) == NameTarget.from_id("acme/tiny")


def test_starter_name_takes_precedence_over_a_recipe_directory():
    create_file("tiny/tt-model.yaml")
    create_file(f"{DEFAULT_STARTER}/tt-model.yaml")
    lookup = Client().services.package_lookup
    assert lookup.get_recipe_path(parse_target("tiny")) == Path("tiny/tt-model.yaml")
    assert lookup.get_recipe_path(parse_target(DEFAULT_STARTER)) is None


def test_path_object_is_never_a_name():
    assert isinstance(Client().parse_target(Path("acme/tiny")), UnknownPathTarget)
