# shellcheck shell=sh
# Makes the GGUF if the compile cache does not have it yet, and then becomes llama-server.
set -eu

if [ ! -f "$GGUF_FILE" ]; then
    # A container's first process gets only the signals that it handles, and a shell handles them only in `wait`.
    trap 'exit 143' TERM INT
    python3 /opt/model/convert.py "$TT_MODEL_WEIGHTS_DIR" "$GGUF_FILE" &
    wait $!
fi
exec llama-server "$@"
