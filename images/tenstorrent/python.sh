#!/bin/bash
# The stages that install Python packages: `tt-smi`, `ttnn`, `server` or `additions`.
# Recipe fields are passed as requirements files. A file is absent if the recipe does not need it.
# shellcheck source=images/tenstorrent/uv.sh
. /.tt/uv.sh

# The plugin provides the device, so vLLM compiles no kernels.
export VLLM_TARGET_DEVICE=empty

# install_requirements FIELD FILE [OPTION...]
install_requirements() {
    [[ -f $2 ]] || return 0
    report_field "$1"
    # A lock file lists all dependencies.
    if [[ -f /.tt/server/lock.txt ]]; then
        install_packages --no-deps --requirement "$2"
    else
        install_packages "${@:3}" --requirement "$2"
    fi
}

# copy_project NAME DIRECTORY
# Copies a source tree, as a Git repository from which setuptools-scm reads its version and files.
copy_project() {
    [[ -d $1 ]] || return 0
    mkdir -p "$2"
    cp -RT "$1" "$2"
    chmod -R a+rX "$2"
    local git=(git -C "$2" -c init.defaultBranch=main -c user.name=tt-model -c user.email=)
    "${git[@]}" init --quiet
    "${git[@]}" add --all --force
    "${git[@]}" commit --quiet --message "$1"
    "${git[@]}" tag --annotate --message "$1" "v$(<"$1.version")"
}

# The server cannot write here, so it would compile these at every start. Not all of them are valid Python.
compile_bytecode() {
    find "$VIRTUAL_ENV" /opt/vllm -name '*.py' "$@" -print0 |
        xargs -0 --no-run-if-empty --max-args 500 --max-procs "$(nproc)" python -m compileall -qq || true
}

override_options=()
if [[ -f /.tt/server/overrides.txt ]]; then override_options=(--override /.tt/server/overrides.txt); fi

case $1 in
tt-smi)
    report_field tt-smi
    uv venv --python "$VIRTUAL_ENV/bin/python" /opt/tt-smi
    install_packages --python /opt/tt-smi tt-smi
    ;;
ttnn)
    report_field ttnn
    SETUPTOOLS_SCM_PRETEND_VERSION_FOR_TTNN=$(</.tt/version/python) \
        install_packages --no-build-isolation --editable /opt/tt-metal
    ;;
server)
    cd /.tt/server
    install_requirements torch torch.txt
    install_requirements runtime.lock lock.txt
    install_requirements runtime.packages packages.txt "${override_options[@]}"
    copy_project vllm /.tt/vllm
    copy_project fork /opt/vllm
    # Until a release is installed, uv takes its dependencies from PyPI's wheel, and those are CUDA's.
    install_requirements runtime.vllm release.txt --no-deps
    install_requirements runtime.vllm vllm.txt "${override_options[@]}"
    uv pip list --format freeze | sed -nE '/^(torch|numpy)==/p' >installed.txt
    install_requirements runtime.vllm companions.txt --constraint installed.txt
    install_requirements runtime.vllm fork.txt "${override_options[@]}"
    install_requirements runtime.vllm fork-plugin.txt "${override_options[@]}"
    # transformers imports torchaudio wherever it is installed, and it loads only with the torch it was built for.
    if [[ -f vllm.txt ]]; then uv pip uninstall --quiet torchaudio; fi
    rm -rf /opt/vllm/.git
    compile_bytecode
    ;;
additions)
    cd /.tt/additions
    touch start-marker
    cp -RT code /opt/tt-metal
    copy_project plugin /.tt/plugin
    install_requirements runtime.plugin plugin.txt "${override_options[@]}"
    install_requirements runtime.extension extension.txt "${override_options[@]}"
    install_requirements runtime.packages packages.txt "${override_options[@]}"
    install_requirements runtime.wheels wheels.txt
    compile_bytecode -cnewer start-marker
    ;;
esac
