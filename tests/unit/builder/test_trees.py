import pytest
from support.authors import commit_files, run_git, write_files

from ttmodel.builder.git import pin_requirement, resolve_commit
from ttmodel.builder.recipe.sources import GitSource
from ttmodel.builder.trees import convert_to_python_version, open_tree
from ttmodel.errors import BuildError


@pytest.fixture
def repo(tmp_path):
    commit_files(tmp_path / "repo", {"src/a": "1", "models/m": "1", ".gitignore": "*.o\n"}, tag="v1.2.0")
    return tmp_path / "repo"


@pytest.fixture
def open_source_tree(tmp_path):
    return lambda tree, *excluded_paths: open_tree(tree, "source.x", tmp_path / "checkouts", excluded_paths)


def test_a_ref_is_pinned_to_its_commit(repo):
    tagged_commit = run_git(repo, "rev-parse", "HEAD")
    run_git(repo, "branch", "zz/main")
    head = commit_files(repo, {})
    pins = {ref: resolve_commit(GitSource(str(repo), ref), "x") for ref in ("main", "zz/main", "v1.2.0", "HEAD")}
    assert pins == {"main": head, "zz/main": tagged_commit, "v1.2.0": tagged_commit, "HEAD": head}
    assert resolve_commit(GitSource(str(repo), "main", tagged_commit), "x") == tagged_commit
    requirement_template = f"a @ git+{repo.as_uri()}%s#subdirectory=src"
    assert pin_requirement(requirement_template % "@zz/main", "x") == requirement_template % f"@{tagged_commit}"
    assert pin_requirement(requirement_template % "", "x") == requirement_template % f"@{head}"
    with pytest.raises(BuildError, match="Did you mean `main`"):
        resolve_commit(GitSource(str(repo), "mian"), "x")


def test_a_checkout_follows_its_ref_and_recovers_from_a_kill(repo, open_source_tree):
    run_git(repo, "config", "uploadpack.allowFilter", "true")
    first = run_git(repo, "rev-parse", "HEAD")
    branch = GitSource(repo.as_uri(), "main")
    directory = open_source_tree(branch).directory
    original_mtime = (directory / "src/a").stat().st_mtime_ns
    run_git(repo, "rm", "models/m")
    second = commit_files(repo, {"models/n": "2"})
    tree = open_source_tree(branch)
    assert tree.list_files() == [".gitignore", "models/n", "src/a"]
    assert (directory / "src/a").stat().st_mtime_ns == original_mtime
    assert tree.get_provenance() == {"sha": second, "repo": None, "dirty": False, "pushed": True}
    (directory / ".git/tt-model-whole").rename(directory / ".git/index.lock")
    assert open_source_tree(GitSource(repo.as_uri(), first[:8])).get_provenance()["sha"] == first
    for missing_commit in ("1234567", "1" * 40):
        with pytest.raises(BuildError, match=f"has no commit {missing_commit}"):
            open_source_tree(GitSource(repo.as_uri(), missing_commit))
    with pytest.raises(BuildError, match=r"source\.x: git cannot fetch"):
        open_source_tree(GitSource(str(repo / "nowhere"), "main"))


def test_a_tree_excludes_git_ignored_files(repo, open_source_tree):
    commit_files(repo / "nested", {"b": "", ".gitignore": "c\n", "c": ""})
    write_files(repo, {"src/new": "", "src/a.o": "", "out/x": ""})
    (repo / "src/a").unlink()
    tree = open_source_tree(str(repo), repo / "out")
    assert tree.list_files(["models"]) == [".gitignore", "nested/.gitignore", "nested/b", "src/new"]
    ignored = open_source_tree(str(write_files(repo / "vendor.o", {"setup.py": "", ".venv/x": "", ".env": ""})))
    assert (ignored.list_files(), ignored.get_provenance()["sha"]) == (["setup.py"], None)


def test_the_version_follows_only_the_files_that_are_built(repo, open_source_tree):
    tree = open_source_tree(str(repo), repo / "out")
    write_files(repo, {"out/x": ""})
    assert tree.get_provenance()["dirty"] is False
    commit_files(repo, {"models/m": "2"})
    write_files(repo, {"models/new": ""})
    assert (tree.get_version(["src/a"]).describe, tree.get_version(["src/a"]).python) == ("v1.2.0", "1.2.0")
    assert tree.get_provenance()["dirty"]
    head = commit_files(repo, {"src/a": "2"}, tag="v1.3.0-dev1")
    write_files(repo, {"src/a": "3"})
    version = tree.get_version(["src/a"])
    assert (version.describe, version.python) == ("v1.3.0-dev1-dirty", f"1.2.1.dev2+g{head[:10]}")


@pytest.mark.parametrize(
    ("describe_output", "version"),
    [("v0.9.19-3-gab", "0.9.20.dev3+gab"), ("2.0rc1-1-gab", "2.0rc2.dev1+gab"), ("x1-0-gab", "0.0.0.dev0")],
)
def test_versions_match_setuptools_scm(describe_output, version):
    assert convert_to_python_version(describe_output) == version


def test_the_variables_of_a_git_hook_do_not_redirect_git(repo, open_source_tree, tmp_path, monkeypatch):
    head = run_git(repo, "rev-parse", "HEAD")
    commit_files(tmp_path / "other", {"b": "1"})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "other/.git"))
    assert open_source_tree(str(repo)).get_provenance()["sha"] == head
