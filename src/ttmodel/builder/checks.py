"""The Python code that runs in a finished image to check it and to list its packages."""

from collections.abc import Iterator

from ttmodel.builder.context import Check
from ttmodel.builder.recipe.reader import Recipe
from ttmodel.manifest.kinds import KINDS

_MISSING_IMPORT_FIX = "List what it imports in `source.code`, or install it under `runtime`."

_TORCH = """\
import torch
version, _, build = torch.__version__.partition("+")
assert build == "cpu", f"torch {torch.__version__} is not a CPU build"
assert pin in (None, version), f"torch is {version}, and tt-metal pins {pin}"
"""

# vLLM starts only if transformers loads, which imports torchvision wherever it is installed.
_TORCHVISION = """\
import importlib.util
if importlib.util.find_spec("torchvision"):
    import torchvision
"""

# The plugin finds a model in the same way, but only logs one that fails to load.
_EXTRA_MODELS = """\
import json, os, pathlib, pkgutil, sys
directory = pathlib.Path(os.environ["EXTRA_MODELS_DIR"])
paths = sorted(directory.glob("*/vllm_metadata.json"))
assert paths, f"there is no {directory}/*/vllm_metadata.json"
for path in paths:
    sys.path.append(str(path.parent))
    pkgutil.resolve_name(json.loads(path.read_bytes())["main_class"])
"""

_FREEZE = """\
import importlib.metadata, re, sysconfig
for distribution in importlib.metadata.distributions(path=[sysconfig.get_path("purelib")]):
    name = re.sub("[-_.]+", "-", distribution.metadata["Name"] or "").lower()
    if name and name not in ("ttnn", "vllm", "vllm-tt-plugin") and not distribution.read_text("direct_url.json"):
        print(f"pin {name}=={distribution.version}")
"""

FREEZE_ALL_SCRIPT = """\
import sys
sys.path = [entry for entry in sys.path if entry not in ("", "/opt/model")]
import json, os, re

def read_text(*parts):
    try:
        with open(os.path.join(*parts), "rb") as file:
            return file.read().decode("utf-8", "replace")
    except OSError:
        return ""

def format_requirement(name, version, origin):
    url = origin.get("url", "file:")
    if url.startswith("file:"):
        return name + "==" + version
    vcs = origin.get("vcs_info")
    if vcs:
        url = "%s+%s@%s" % (vcs["vcs"], url, vcs["commit_id"])
    if "subdirectory" in origin:
        url += "#subdirectory=" + origin["subdirectory"]
    return name + " @ " + url

seen = set()
for directory in filter(os.path.isdir, sys.path):
    if not os.access(directory, os.R_OK):
        continue
    for entry in sorted(os.listdir(directory)):
        if entry.endswith((".dist-info", ".egg-info")):
            path = os.path.join(directory, entry)
            text = read_text(path, "METADATA") or read_text(path, "PKG-INFO") or read_text(path)
            fields = dict(reversed(re.findall(r"(?m)^(Name|Version): *(\\S+)", text)))
            name = re.sub("[-_.]+", "-", fields.get("Name", "")).lower()
            if len(fields) == 2 and name not in seen:
                seen.add(name)
                origin = json.loads(read_text(path, "direct_url.json") or "{}")
                print("pin " + format_requirement(name, fields["Version"], origin))
"""
"""Lists every package that the Python of a base image or of a Dockerfile can import.

That Python may be old or trimmed, so this does not use `importlib.metadata`.
"""

FREEZE_CHECK = Check("requirements.lock", _FREEZE, "Check that `extensions.build` does not break the image's Python.")
"""Lists the packages that can be reinstalled from an index. The recipe itself names the others."""


def parse_freeze_output(output: str) -> str:
    """Return the content of requirements.lock from the `output` of a freeze script."""
    pins = {line.removeprefix("pin ") for line in output.splitlines(keepends=True) if line.startswith("pin ")}
    return "".join(sorted(pins))


def iter_author_checks(recipe: Recipe) -> Iterator[Check]:
    """Yield a check for each entry of the recipe's `verify`."""
    for index, source in enumerate(recipe.verify):
        first_line, *other_lines = source.strip().splitlines() or [""]
        yield Check(
            f"verify[{index}] ({first_line}{' ...' if other_lines else ''})", source, "Fix the code or the check."
        )


def iter_kind_checks(recipe: Recipe, torch: str | None, extra_models: bool) -> Iterator[Check]:
    """Yield the checks of what the recipe's kind needs to start. `torch` is the required version, if any."""
    kind = KINDS[recipe.manifest.kind]
    yield Check("`import ttnn`", "import ttnn", "If a library is missing, add it to `extensions.apt`.")
    yield Check(
        "The check of torch",
        f"pin = {torch!r}\n{_TORCH}",
        "Name a `+cpu` build in `runtime.packages`, `.overrides` or `.lock`, and check TT_MODEL_TORCH_INDEX.",
    )
    if recipe.vllm:
        yield Check(
            "`import vllm, vllm_tt_plugin`",
            "import vllm, vllm_tt_plugin",
            "Check that the versions of vLLM and its plugin are compatible.",
        )
        yield Check(
            "`import torchvision`",
            _TORCHVISION,
            "It must be the `+cpu` build for this torch. Check TT_MODEL_TORCH_INDEX and the recipe's pins.",
        )
    if extra_models and "extra_models_dir" in kind.install_keys:
        yield Check(
            "The check of EXTRA_MODELS_DIR", _EXTRA_MODELS, f"Check `runtime.extra_models_dir`. {_MISSING_IMPORT_FIX}"
        )
    if kind.fork_launcher:
        launcher = f"import {kind.fork_launcher}"
        yield Check(f"`{launcher}`", launcher, "List models/common in `source.code`.")
    if "app" in kind.launch_keys:
        source = f"import pkgutil, uvicorn; pkgutil.resolve_name({recipe.runtime['app']!r})"
        yield Check("The import of `runtime.app`", source, _MISSING_IMPORT_FIX)
