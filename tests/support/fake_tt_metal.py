"""Minimal fakes of Tenstorrent's build inputs: two base images, tt-metal, vLLM, its plugin, torch and tt-smi.

Each keeps what the Dockerfile relies on in the real one. tt-metal compiles a library with ccache that links to
one in the MPI directory, and its tracy creates a directory when it is imported. vLLM builds only for the empty target
and takes its version from git.
"""

import hashlib
import os
import subprocess
import tarfile
import zipfile

from support.authors import commit_files, run_git, write_files
from support.layers import FAKE_SERVER
from ttmodel.builder.host_settings import open_host_secrets, read_pip_settings
from ttmodel.engine.builder import BuildRequest, ImageBuilder
from ttmodel.engine.client import ContainerEngine
from ttmodel.settings import Settings

PYTHON = "3.11"
VERSION = "999.1"
"""The version of each fake release, which is above any on PyPI."""

# Like the real one it has uv, which finds a Python here and so downloads none.
BUILDER = """
ARG BASE
FROM $BASE
RUN --mount=type=secret,id=host-env,target=/.tt-host-env --mount=type=secret,id=host-ca,target=/.tt-host-ca \\
    . /.tt-host-env && apt-get update -q \\
    && apt-get install -qy --no-install-recommends ca-certificates ccache gcc git libc6-dev python3-pip \\
    && pip install --break-system-packages --no-cache-dir uv
RUN home=/usr/local/share/uv/cpython-$(python3 -V | cut -c8-)-linux-$(uname -m)-gnu \\
    && mkdir -p $home/bin $home/lib && cp -L /usr/bin/python3.11 $home/bin && cp -RL /usr/lib/python3.11 $home/lib \\
    && ln -s python3.11 $home/bin/python3 && ln -s python3.11 $home/bin/python
RUN mkdir -p /opt/openmpi-v5.0.7-ulfm/lib /opt/tenstorrent/sfpi && touch /opt/tenstorrent/sfpi/compiler \\
    && echo 'int ranks(void) { return 2; }' | gcc -xc -shared -fPIC -o /opt/openmpi-v5.0.7-ulfm/lib/libmpi.so -
"""
# uv's own Pythons bring these libraries along, and Debian's does not. Ubuntu 24.04 has that user.
# An empty libgl1 keeps Mesa and LLVM, half of the image, out of each test.
RUNTIME = """
ARG BASE
FROM $BASE
RUN --mount=type=secret,id=host-env,target=/.tt-host-env --mount=type=secret,id=host-ca,target=/.tt-host-ca \\
    . /.tt-host-env && apt-get update -q \\
    && apt-get install -qy --no-install-recommends libexpat1 libncursesw6 libreadline8 libsqlite3-0 \\
    && rm -rf /var/lib/apt/lists/* && useradd --uid 1000 ubuntu
RUN mkdir -p /tmp/gl/DEBIAN && printf '%s\\n' 'Package: libgl1' 'Version: 9:9' 'Architecture: all' 'Maintainer: none' \\
    'Description: empty' > /tmp/gl/DEBIAN/control && dpkg-deb --build /tmp/gl && dpkg --install /tmp/gl.deb
"""

TT_METAL = {
    ".gitignore": "/build*\n!/build_metal.sh\n/runtime\n__pycache__\n",
    "build_metal.sh": """#!/bin/bash
set -eu
[[ $* == "--enable-ccache --cpm-source-cache /cpm" && -w /cpm && ! -e models && -f tests/CMakeLists.txt ]]
mkdir -p build_Release/lib runtime
ln -s build_Release build
git describe --abbrev=10 --first-parent --dirty=-dirty > runtime/version
ccache gcc -fPIC -c tt_metal/metal.c -o build_Release/metal.o
gcc -shared build_Release/metal.o -L/opt/openmpi-v5.0.7-ulfm/lib -lmpi -o build_Release/lib/libtt_metal.so
""",
    "tt_metal/metal.c": '#include "third_party/umd/umd.h"\nint ranks();\nint cores() { return ranks() * CORES; }\n',
    "tt_metal/python_env/requirements-dev.txt": (
        f"torch==2.0 ; platform_machine == 'aarch64'\ntorch=={VERSION} ; platform_machine == 'x86_64'\n"
    ),
    "tests/CMakeLists.txt": "",
    "tools/__init__.py": "",
    "ttnn/ttnn/__init__.py": "import ctypes\nCORES = ctypes.CDLL('libtt_metal.so').cores()\n",
    "ttnn/tracy/__init__.py": """import os, pathlib
TRACES = pathlib.Path(os.environ["TT_METAL_HOME"], "build/profiler/build_wasm/traces")
TRACES.mkdir(parents=True, exist_ok=True)
""",
    "pyproject.toml": "[project]\nname = 'ttnn'\ndynamic = ['version']\n[tool.setuptools_scm]\n",
    "setup.py": """import os, setuptools
assert os.path.exists(".git")
setuptools.setup(packages=["ttnn", "tracy"], package_dir={"": "ttnn"})
""",
    "models/common/fake_server.py": FAKE_SERVER.read_text(),
    "models/common/readiness_check/run_vllm_server.py": """import vllm, vllm_tt_plugin
from models.common import fake_server
if __name__ == "__main__":
    fake_server.main("run_vllm_server")
""",
    "models/tiny/net.py": "import tracy, ttnn\nclass Net:\n    LAYERS = 36\n",
    "models/tiny/bundles/tiny/vllm_metadata.json": '{"main_class": "adapter:Net"}',
    "models/tiny/bundles/tiny/adapter.py": "from models.tiny.net import Net\n",
    "models/tiny/app.py": """import os, fastapi, ttnn
app = fastapi.FastAPI()
@app.get("/inspect")
def inspect():
    return {"env": dict(os.environ), "cores": ttnn.CORES, "cwd": os.getcwd(), "pid": os.getpid()}
""",
    "models/other/net.py": "",
}


def make_project_files(name, extra="", subdirectory=""):
    """Return the files of a Python project whose version comes from git."""
    module = name.replace("-", "_")
    pyproject = f"""[build-system]
requires = ["setuptools>=77", "setuptools-scm>=8"]
build-backend = "setuptools.build_meta"
[tool.setuptools]
packages = ["{module}"]
[tool.setuptools_scm]
search_parent_directories = true
fallback_version = "{VERSION}"
[project]
name = "{name}"
dynamic = ["version"]
{extra}
"""
    return {f"{subdirectory}pyproject.toml": pyproject, f"{subdirectory}{module}/__init__.py": "STATE = 'first'\n"}


VLLM = make_project_files(
    "vllm", f'dependencies = ["torchaudio=={VERSION}", "six"]\nscripts = {{vllm = "vllm:main"}}'
) | {
    "setup.py": "import os, setuptools\nassert os.environ['VLLM_TARGET_DEVICE'] == 'empty'\nsetuptools.setup()\n",
    "vllm/__init__.py": "def main():\n    from models.common import fake_server\n    fake_server.main('vllm')\n",
}
PLUGIN = make_project_files("vllm-tt-plugin")


def create_tt_metal(directory):
    """Create a clean checkout at the release v0.78.0, with UMD as a submodule."""
    umd = directory.with_name("umd")
    commit_files(umd, {"CMakeLists.txt": "", "umd.h": "#define CORES 70\n"})
    run_git(write_files(directory, TT_METAL), "init")
    run_git(directory, "submodule", "add", umd, "tt_metal/third_party/umd")
    commit_files(directory, {}, tag="v0.78.0")
    return directory


def write_wheel(directory, name, version, source="", script=None, requires=()):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = [
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}",
        *(f"Requires-Dist: {requirement}" for requirement in requires),
    ]
    files = {
        f"{module}/__init__.py": f"__version__ = {version!r}\n{source}",
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{script} = {module}:main\n" if script else "",
    }
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{module}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member_name, text in (files | {f"{info}/RECORD": "".join(f"{name},,\n" for name in files)}).items():
            archive.writestr(member_name, text)
    return path


def write_releases(directory):
    """Fill a directory for PIP_FIND_LINKS. As on real indexes, torch and vLLM also have builds to avoid."""
    for version in (VERSION, f"{VERSION}+cpu", "999.2+cpu"):
        write_wheel(directory, "torch", version)
        write_wheel(directory, "torchvision", version, requires=[f"torch=={version.partition('+')[0]}"])
    write_wheel(directory, "numba", VERSION)
    write_wheel(directory, "torchaudio", VERSION)
    write_wheel(directory, "tt-smi", VERSION, "def main():\n    print('reset')\n", script="tt-smi")
    write_wheel(directory, "vllm-tt-plugin", VERSION)
    write_wheel(directory, "vllm", VERSION, "raise ImportError('the CUDA build')", requires=["torch==1+cu130"])
    with tarfile.open(directory / f"vllm-{VERSION}.tar.gz", "w:gz") as archive:
        archive.add(write_files(directory.with_name("release"), VLLM), f"vllm-{VERSION}")
    return directory


def build_variables(directory):
    """Return the variables for `package`: the base images, and the caller's proxy and pip settings."""
    pip = read_pip_settings(os.environ)
    variables = {"PIP_" + key.upper().replace("-", "_"): value for key, value in pip.items()}
    variables |= {
        name: value for name, value in os.environ.items() if name.lower().endswith("_proxy") or name == "SSL_CERT_FILE"
    }
    variables |= {"PIP_FIND_LINKS": str(write_releases(directory / "releases")), "TT_MODEL_TORCH_INDEX": ""}
    builder = ImageBuilder(ContainerEngine(Settings()))
    (directory / "empty").mkdir()
    for role, text in {"BUILDER": BUILDER, "RUNTIME": RUNTIME}.items():
        tag = f"tt-model/test-{role.lower()}:{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        variables[f"TT_MODEL_{role}_IMAGE"] = tag
        if _has_image(tag):
            continue
        # scripts/test provides one of the two.
        base = next(filter(_has_image, ["debian:bookworm-slim"]), "tt-model/base-debian:bookworm-slim")
        (directory / role).write_text(text)
        with open_host_secrets(os.environ) as secrets:
            build = BuildRequest(
                directory / role, directory / "empty", tag, {"BASE": base}, secrets, directory / f"{role}.log"
            )
            builder.build(build, print, print)
    return variables


def _has_image(image):
    return not subprocess.run(["docker", "image", "inspect", image], capture_output=True, check=False).returncode
