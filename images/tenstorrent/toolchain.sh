#!/bin/bash
# The `toolchain` stage.
# shellcheck source=images/tenstorrent/uv.sh
. /.tt/uv.sh

report_field source.python
command -v uv >/dev/null || python3 -m pip install --quiet --no-cache-dir --target /.tt/uv uv
# The builder image's Python does not exist in the final image.
uv venv --relocatable --python-preference only-managed --python "$(</.tt/toolchain/python)" "$VIRTUAL_ENV"
# tt-metal is installed without build isolation, so it builds with these. pip is for `extensions.build`.
install_packages setuptools==80.10.2 setuptools-scm==8.1.0 wheel pip

# The last stage copies these directories, which not every builder image or kind creates.
mkdir -p /opt/openmpi-v5.0.7-ulfm /opt/tenstorrent /opt/vllm
