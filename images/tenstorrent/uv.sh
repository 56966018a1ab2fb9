# shellcheck shell=bash
# Sourced by the scripts that install Python packages. It converts the host's pip settings to uv's.
set -euo pipefail
# BuildKit interleaves stdout and stderr in no fixed order, which would separate a message from its field.
exec 2>&1

# shellcheck source=/dev/null
. /.tt-host-env

export UV_CACHE_DIR=/.tt-uv-cache UV_LINK_MODE=copy UV_NO_PROGRESS=1
export UV_PYTHON_INSTALL_DIR=/usr/local/share/uv
export UV_HTTP_TIMEOUT=300
if [[ ${PIP_PROXY:-} ]]; then export HTTP_PROXY=$PIP_PROXY HTTPS_PROXY=$PIP_PROXY; fi

# Select the best version from all indexes, as pip does, so that torch's `+cpu` build is preferred to PyPI's.
index_options=(--index-strategy unsafe-best-match)
set -f
for url in ${PIP_INDEX_URL:-}; do index_options+=(--index-url "$url"); done
for url in ${PIP_EXTRA_INDEX_URL:-} $TT_MODEL_TORCH_INDEX; do index_options+=(--extra-index-url "$url"); done
for url in ${PIP_FIND_LINKS:-}; do index_options+=(--find-links "$url"); done
for host in ${PIP_TRUSTED_HOST:-}; do index_options+=(--allow-insecure-host "$host"); done
set +f
if [[ ${PIP_NO_INDEX:-} =~ ^(1|[YyTt].*|[Oo][Nn])$ ]]; then index_options+=(--no-index); fi

# Prints the recipe field that is being processed; `package` displays it.
report_field() { echo "tt-model: $1"; }

install_packages() { uv pip install "${index_options[@]}" "$@"; }
