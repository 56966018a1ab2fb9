"""The build context of the Tenstorrent Dockerfile. test_package_tenstorrent.py runs the build."""

import itertools

import pytest
import yaml
from support.authors import commit_files, write_files
from support.hub import collect_files

from ttmodel.builder.recipe.reader import parse_recipe
from ttmodel.builder.requirements import find_torch_pin
from ttmodel.builder.tenstorrent import write_tenstorrent_context
from ttmodel.builder.trees import open_tree
from ttmodel.errors import BuildError

TREE = {
    "build_metal.sh": "",
    "build_Release/lib/old.so": "",
    "tt_metal/third_party/umd/CMakeLists.txt": "",
    "tt_metal/python_env/requirements-dev.txt": "torch==2.7.1\n",
    "ttnn/models/kept.py": "",
    "models/m/app.py": "",
    "ports/p.py": "",
}
DIT = {"app": "models.m.app:app"}
PLUGIN = {"vllm": {"version": "1.0"}, "plugin": {"version": "1.0"}}


@pytest.fixture
def write_context(tmp_path):
    """Return a function that writes the context for `tmp_path/metal`, and returns the plan and {path: text}."""
    write_files(tmp_path / "metal", TREE)
    counter = itertools.count()

    def write_recipe_context(kind, runtime, lock=None, **source):
        recipe = {"repo": "a/b", "name": "b", "weights": "a/w", "arch": "blackhole", "kind": kind, "runtime": runtime}
        recipe["serve"] = {"hardware": "p150", "mesh_device": "P150", "max_num_seqs": 1, "block_size": 64}
        defaults = {"tt_metal": str(tmp_path / "metal"), "code": ["models/m", "ports"], "ubuntu": "22.04"}
        parsed_recipe = parse_recipe(
            yaml.safe_dump(recipe | {"source": defaults | {"python": "3.10"} | source}).encode(), "r"
        )
        directory = tmp_path / f"context-{next(counter)}"
        plan = write_tenstorrent_context(
            parsed_recipe, lock, lambda *tree: open_tree(*tree, tmp_path / "git", ()), directory, ""
        )
        return plan, {name: path.read_text() for name, path in collect_files(directory).items()}

    return write_recipe_context


def test_model_changes_and_nested_clones_do_not_change_the_context(write_context, tmp_path):
    _, before = write_context("tt-dit-server", DIT)
    compiled_paths = {name.removeprefix("tt-metal/") for name in before if name.startswith("tt-metal/")}
    assert compiled_paths == set(TREE) - {"build_Release/lib/old.so", "models/m/app.py", "ports/p.py"}
    write_files(tmp_path / "metal", {"models/m/app.py": "1", "ports/p.py": "1", "ports/new.py": ""})
    commit_files(tmp_path / "metal/plugin", {"setup.py": ""})
    assert write_context("tt-dit-server", DIT)[1] == before


def test_extra_code_overrides_the_context_but_not_the_source_tree(write_context, tmp_path):
    patch = write_files(tmp_path / "patch", {"ttnn/models/kept.py": "patched", "models/m/app.py": "later"})
    plan, files = write_context("tt-dit-server", DIT, extra_code=[{"root": str(patch), "paths": ["ttnn", "models"]}])
    assert files["tt-metal/ttnn/models/kept.py"] == "patched"
    assert {str(name): path.read_text() for name, path in plan.code.files.items()}["models/m/app.py"] == "later"
    assert (tmp_path / "metal/ttnn/models/kept.py").read_text() == ""


def test_a_link_in_a_fetched_tree_cannot_publish_the_authors_files(write_context, tmp_path):
    (write_files(tmp_path / "remote", {"lib/a.py": ""}) / "lib/notes").symlink_to(
        write_files(tmp_path, {"notes": "mine"}) / "notes"
    )
    commit_files(tmp_path / "remote", {})
    extra = [{"root": {"repo": str(tmp_path / "remote"), "ref": "main"}, "paths": ["lib"]}]
    with pytest.raises(BuildError, match="lib/notes links to a place outside"):
        write_context("tt-dit-server", DIT, extra_code=extra)


def test_recipe_requirements_override_the_defaults_of_the_kind(write_context):
    assert write_context("tt-dit-server", DIT | {"packages": ["torch"]})[1]["server/torch.txt"] == "torch==2.7.1\n"
    _, files = write_context("tt-dit-server", DIT | {"packages": ["Pydantic<3", "torch==2.9", "/opt/tt-metal/ports"]})
    assert files["server/packages.txt"].split() == ["fastapi", "uvicorn", "pillow", "Pydantic<3", "torch==2.9"]
    assert files["server/torch.txt"] == "torch==2.9\n"
    assert "additions/code/ports/p.py" in files
    _, files = write_context("vllm-plugin", PLUGIN | {"overrides": ["numpy==2.0", "numba<1"]})
    assert files["server/companions.txt"].split() == ["torchvision", "numba<1"]
    assert files["server/overrides.txt"].split() == ["opencv-python-headless==4.11.0.86", "numpy==2.0", "numba<1"]


def test_a_lock_replaces_all_packages_except_direct_urls(write_context):
    _, files = write_context("tt-dit-server", DIT | {"packages": ["a", "b @ https://a.test/b.whl"]}, lock="c==1\n")
    assert (files["server/lock.txt"], files["server/packages.txt"]) == ("c==1\n", "b @ https://a.test/b.whl\n")


def test_a_missing_input_is_reported(write_context, tmp_path):
    write_files(tmp_path, {"vllm-1.whl": "", "vllm-2.whl": ""})
    for runtime, expected_message in [
        ({"vllm": {"wheel": f"{tmp_path}/vllm-*.whl"}}, "several files: vllm-1.whl, vllm-2.whl"),
        ({"wheels": ["~nobody-here/a.whl"]}, r"runtime\.wheels\[0\]: no wheel"),
        ({"plugin": {"path": str(tmp_path / "absent")}}, "runtime.plugin: there is no directory"),
        ({"plugin": {"path": str(tmp_path / "metal")}}, "no pyproject.toml"),
        ({"extension": "models/absent"}, "runtime.extension"),
    ]:
        with pytest.raises(BuildError, match=expected_message):
            write_context("vllm-plugin", PLUGIN | runtime)
    with pytest.raises(BuildError, match="git submodule update"):
        write_context("vllm-plugin", PLUGIN, tt_metal=str(tmp_path))


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("torchvision==1\ntorch==2.2.1+cpu  # old\n", "2.2.1"),
        ("torch==1 ; platform_machine != 'x86_64'\ntorch==2 ; platform_machine == \"x86_64\"\n", "2"),
        ("torch==1 ; platform_machine == 'aarch64'\n# torch==3\n", None),
        ("-r a.txt\ntorch==1 ; python_version > '3.10'\ntorch==2 ; python_version == '3.10'\n", "2"),
    ],
)
def test_the_torch_pin_is_the_one_for_x86_64(text, version):
    assert find_torch_pin(text, "3.10.4") == version


@pytest.mark.parametrize("pin", ["Torch==2.8 \\\n  --hash=a:00", "torch==2.8 --hash=a:00", "torch==2.8  # via a"])
def test_a_lock_that_pins_torch_replaces_the_pin_of_tt_metal(write_context, pin):
    assert "server/torch.txt" not in write_context("tt-dit-server", DIT, lock=f"--no-index\n{pin}\n")[1]
    assert "server/torch.txt" in write_context("tt-dit-server", DIT, lock=f"# {pin}\n")[1]
