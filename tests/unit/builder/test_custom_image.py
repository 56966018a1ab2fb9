import pytest
from support.authors import write_files

from ttmodel.builder.custom_image import write_custom_context
from ttmodel.builder.dockerfile import parse_dockerfile
from ttmodel.builder.dockerignore import IgnoreRules
from ttmodel.builder.inputs import compute_inputs_sha256
from ttmodel.builder.requirements import check_pinned
from ttmodel.errors import BuildError, InvalidFileError

STAGES = """\
ARG TAG="3.12"
ARG BASE=python:${TAG}-slim
FROM --platform=linux/amd64 \\
    $BASE AS Tools
RUN python3 <<'PY'
from os import path
copy = 1
PY
FROM tools
# FROM commented:1
COPY --from=Tools /a /a
COPY --from=0 /b /b
COPY --from=acme/uv:1 /uv /uv
RUN --mount=type=cache,target=/c --mount=type=bind,source=Pins/a.txt,target=/p true
COPY --chown=1 ./app/x *.toml /srv/
ADD ["my data", "/data"]
FROM scratch
"""


def test_a_dockerfile_lists_its_images_and_context_patterns():
    dockerfile = parse_dockerfile(STAGES)
    assert list(dockerfile.images.values()) == ["python:3.12-slim", "acme/uv:1"]
    assert dockerfile.context_patterns == ("Pins", "app", "*.toml", "my data")
    replaced = dockerfile.with_images({"python:3.12-slim": "local/python:1", "acme/uv:1": "local/uv:1"})
    assert replaced == STAGES.replace("$BASE AS", "local/python:1 AS").replace("acme/uv:1", "local/uv:1")


@pytest.mark.parametrize("line", ["COPY . /srv", "COPY $APP /srv", "RUN --mount=target=/src make", "ADD a/.. /b"])
def test_an_unbounded_source_uses_the_whole_context(line):
    assert parse_dockerfile(f"FROM a\n{line}\n").context_patterns is None


@pytest.mark.parametrize(
    ("rules", "ignored_path", "included_path"),
    [
        ("*.md", "a.md", "docs/a.md"),
        ("**/*.md", "docs/deep/a.md", "a.MD"),
        ("/data/", "data/a/b", "app/data/a"),
        ("*\n!app\napp/tmp", "app/tmp/a", "app/a"),
        ("# a\n v[0-9]? ", "v1x", "# a"),
        ("a/**", "a/b/c", "ab"),
    ],
)
def test_ignore_rules_follow_docker(rules, ignored_path, included_path):
    assert IgnoreRules(rules, "").is_ignored(ignored_path)
    assert not IgnoreRules(rules, "").is_ignored(included_path)


def test_an_invalid_ignore_rule_is_reported_with_its_line():
    with pytest.raises(InvalidFileError, match=r"\.dockerignore:2"):
        IgnoreRules("a\n[z-a]", ".dockerignore")


def write_and_list_context(directory, target, context_patterns=None):
    write_custom_context(
        directory / "Dockerfile", directory, context_patterns, [directory / "out", directory / "tt-model.yaml"], target
    )
    return {str(path.relative_to(target)) for path in target.rglob("*") if not path.is_dir()}


def test_the_context_omits_ignored_private_and_generated_files(tmp_path):
    names = "app/a app/.env .env .git/HEAD out/x tt-model.yaml data/big data/keep old/m/x old/.m.work/lock"
    directory = write_files(tmp_path / "own", dict.fromkeys(names.split(), "") | {".dockerignore": "data\n!data/keep"})
    assert write_and_list_context(directory, tmp_path / "1") == {"app/a", "data/keep", ".dockerignore"}
    assert write_and_list_context(directory, tmp_path / "2", ["ap*"]) == {"app/a"}
    (directory / "app/link").symlink_to("../data/keep")
    assert "data/keep" in write_and_list_context(directory, tmp_path / "3", ["app"])
    write_files(directory, {"Dockerfile.dockerignore": "*\n!data"})
    assert write_and_list_context(directory, tmp_path / "4") == {"data/big", "data/keep"}


def test_the_inputs_digest_covers_content_names_modes_and_settings(tmp_path):
    file = write_files(tmp_path, {"a/b": "1"}) / "a/b"
    digests = [compute_inputs_sha256(tmp_path, "other"), compute_inputs_sha256(tmp_path, "")]
    file.touch()
    assert compute_inputs_sha256(tmp_path, "") == digests[-1]
    for change in (lambda: file.write_text("2"), lambda: file.chmod(0o755), lambda: file.rename(tmp_path / "a/c")):
        change()
        digests.append(compute_inputs_sha256(tmp_path, ""))
    assert len(set(digests)) == 5


def test_a_lock_may_contain_exact_versions_urls_paths_and_options():
    pinned = "# b\na[x]==1.0 ; os_name == 'posix' \\\n  --hash=sha256:00\nc @ file:///c\n./d\ne-1.whl\n--pre\nf===1\n"
    check_pinned(pinned)
    with pytest.raises(BuildError, match=r"for g, h>=2, i==1\.\*"):
        check_pinned(f"{pinned}g  # why\nh>=2\ni==1.*\n")


def test_an_unset_variable_is_empty_and_the_platform_is_known():
    dockerfile = parse_dockerfile("ARG REGISTRY\nFROM ${REGISTRY}mine:1\nFROM tools:$TARGETOS")
    assert list(dockerfile.images.values()) == ["mine:1", "tools:linux"]


@pytest.mark.parametrize(("last_stage", "expected"), [("FROM Tools", True), ("FROM debian", False)])
def test_only_the_final_stage_and_its_bases_set_the_working_directory(last_stage, expected):
    assert parse_dockerfile(f"FROM debian AS tools\nWORKDIR /src\n{last_stage}").has_workdir is expected
