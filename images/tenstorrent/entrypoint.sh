#!/bin/sh
# Runs the launch's command as process 1, so that it receives the signal to close its devices.
set -eu

if [ $# -eq 0 ]; then
    echo "This image is part of a tt-model package. \`tt-model serve PACKAGE\` starts it," >&2
    echo "and \`tt-model serve PACKAGE --print\` shows the whole \`docker run\` command." >&2
    exit 1
fi

# tt-metal writes under the working directory, and this user does not own the image's directories.
mkdir -p "$HOME/work"
cd "$HOME/work"
export TT_METAL_LOGS_PATH="${TT_METAL_LOGS_PATH:-$PWD/logs}"
mkdir -p "$TT_METAL_CACHE" "$TT_METAL_LOGS_PATH"

# vLLM would load only the plugins in this variable, and omit the model's.
unset VLLM_PLUGINS
[ -n "${TT_VLLM_BUILTIN_MODELS:-}" ] || unset TT_VLLM_BUILTIN_MODELS

exec "$@"
