#!/bin/sh
# One RUN of a Dockerfile: `apt [FIELD]`, `pip` or `steps`, on the files in /.tt-input.
# With no files it uses only the shell's builtins, so a base image needs neither apt nor pip.
# A line that starts with `tt-model: ` names the recipe field that is being processed; `package` displays it.
set -eu
# BuildKit interleaves stdout and stderr in no fixed order, which would separate a message from its field.
exec 2>&1

input=/.tt-input
venv=/opt/tt-venv

# shellcheck source=/dev/null
. /.tt-host-env

exit_with_error() {
    echo "error: $1"
    exit 1
}

run_apt_get() {
    DEBIAN_FRONTEND=noninteractive apt-get -q -o Dpkg::Use-Pty=0 \
        ${SSL_CERT_FILE:+-o Acquire::https::CAInfo="$SSL_CERT_FILE"} "$@"
}

install_apt() {
    [ -f $input/packages ] || return 0
    echo "tt-model: $1"
    shift
    command -v apt-get >/dev/null ||
        exit_with_error "the base image has no apt-get; install with extensions.build instead"
    while read -r package; do set -- "$@" "$package"; done <$input/packages
    run_apt_get update
    run_apt_get install -y --no-install-recommends "$@"
    run_apt_get clean
    rm -rf /var/lib/apt/lists/*
}

# Packages are installed into the base image's Python, so that its programs can import them. If it has
# no pip, or is externally managed (PEP 668), a virtual environment with its site packages is used instead.
prepare_python() {
    command -v python3 >/dev/null || exit_with_error "the base image has no python3; add python3-venv to extensions.apt"
    python3 -c '
import importlib.util, os, sys, sysconfig
marker = os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
managed = sys.prefix == sys.base_prefix and os.path.exists(marker)
sys.exit(managed or not importlib.util.find_spec("pip"))' && return 0
    if python3 -c 'import sys; sys.exit(sys.prefix == sys.base_prefix)'; then
        python3 -m ensurepip
    else
        python3 -m venv --system-site-packages $venv
    fi || exit_with_error "the base image's Python has no pip; add python3-venv to extensions.apt"
    hash -r
}

run_pip_install() {
    PIP_ROOT_USER_ACTION=ignore python3 -m pip install \
        --no-cache-dir --no-input --disable-pip-version-check --progress-bar off "$@"
}

install_pip() {
    if [ -f $input/lock.txt ]; then
        echo "tt-model: runtime.lock"
        set -- --no-deps -r $input/lock.txt
    elif [ -f $input/packages.txt ]; then
        echo "tt-model: runtime.packages"
        set -- -r $input/packages.txt
    else
        return 0
    fi
    prepare_python
    # PyTorch's index also hosts copies of other projects, and where it is unreachable, pip would wait for
    # a timeout for every package. So it is queried only for the `+cpu` pins.
    if [ -f $input/cpu.txt ] && [ -n "$TT_MODEL_TORCH_INDEX" ]; then
        run_pip_install --no-deps --extra-index-url "$TT_MODEL_TORCH_INDEX" -r $input/cpu.txt
    fi
    run_pip_install "$@"
}

run_steps() {
    index=0
    while [ -f $input/$index.sh ]; do
        echo "tt-model: extensions.build[$index]"
        (cd / && /bin/sh -e $input/$index.sh)
        index=$((index + 1))
    done
}

case $1 in
apt) install_apt "${2:-extensions.apt}" ;;
pip) install_pip ;;
steps) run_steps ;;
esac
