#!/bin/bash
# The `trimmed` stage.
set -euo pipefail
shopt -s dotglob extglob

cd /opt/tt-metal
rm -rf -- !(runtime|build_Release|tt_metal|ttnn|tools|setup.py|pyproject.toml) build_Release/!(lib)
ln -s build_Release build
# Importing tracy creates this directory if it is missing, which only the owner of tt-metal could do.
install -d -m 1777 build_Release/profiler/build_wasm/traces
# The server cannot write here, so it would compile these at every start. Not all of them are valid Python.
python -m compileall -qq -j0 ttnn tools || true
# The files have the modes of the author's checkout, and the server may run under any uid.
find . ! -type l ! -perm -o=r -exec chmod a+rX {} +
