# shellcheck shell=bash
# The setup functions of scripts/demo, scripts/test and scripts/benchmark. All of them are idempotent.
# System packages are installed only as root on Debian or Ubuntu; otherwise the error names the command to run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
python_version=$(<"$root/.python-version")
starter=smollm2-135m-llama
engine_message=
is_apt_index_updated=
PATH=$PATH:/usr/sbin:/sbin

log_step() { printf '==> %s\n' "$*" >&2; }
has_program() { command -v "$1" >/dev/null; }

exit_with_error() {
    printf 'error: %s\n\nhint: %s\n' "$1" "$2" >&2
    exit 1
}

can_install_packages() { ((EUID == 0)) && has_program apt-get; }

update_apt_index() {
    # One unreachable third-party source must not abort the setup. A missing package fails the installation.
    [[ $is_apt_index_updated ]] || apt-get update -qq >&2 || true
    is_apt_index_updated=1
}

is_package_available() { apt-cache policy "$1" 2>/dev/null | grep 'Candidate: [0-9]' >/dev/null; }

install_packages() {
    can_install_packages || exit_with_error "These packages are missing: $*" \
        "On Debian or Ubuntu run \`sudo apt-get install $*\`. On other systems, install the equivalents. Then run this again."
    log_step "Installing $*"
    update_apt_index
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 "$@" </dev/null >/dev/null ||
        exit_with_error "apt-get could not install $*" "Fix the error above, then run this again."
}

# ensure_programs PROGRAM=PACKAGE...: installs the PACKAGE of each PROGRAM that is not in PATH.
ensure_programs() {
    local pair missing=()
    for pair; do has_program "${pair%=*}" || missing+=("${pair#*=}"); done
    ((${#missing[@]} == 0)) || install_packages "${missing[@]}"
}

# is_supported_python PROGRAM
is_supported_python() { "$1" -c "import sys; sys.exit(sys.version_info < (${python_version/./, }))" &>/dev/null; }

# install_tool [EXTRAS]: installs the checkout into .venv in editable mode. With EXTRAS, the versions are locked.
install_tool() {
    local extras=${1:-} stamp expected python
    if ! is_supported_python "$venv/bin/python" || ! "$venv/bin/python" -m pip --version &>/dev/null; then
        python=python$python_version
        is_supported_python "$python" || python=python3
        is_supported_python "$python" || exit_with_error "tt-model needs Python $python_version or later, and PATH has none" \
            "Install it, for example with \`uv python install $python_version\` or \`pyenv install $python_version\`, then run this again."
        "$python" -m venv --clear "$venv" ||
            exit_with_error "$python could not create $venv" "On Debian or Ubuntu, install python$python_version-venv."
    fi
    stamp=$venv/.installed$extras
    # The version is computed at installation, from the commit.
    expected="$root $(cat "$root/pyproject.toml" "$root/requirements-dev.lock" | cksum) $(git -C "$root" rev-parse HEAD 2>/dev/null || true)"
    if [[ ! -x $venv/bin/tt-model || $(cat "$stamp" 2>/dev/null) != "$expected" ]]; then
        log_step "Installing tt-model into $venv"
        "$venv/bin/python" -m pip install -qq --disable-pip-version-check -e "$root${extras:+[$extras]}" \
            ${extras:+--constraint "$root/requirements-dev.lock"} ||
            exit_with_error "pip could not install tt-model" "Fix the error above, then run this again."
        echo "$expected" >"$stamp"
    fi
}

is_engine_responding() { docker version &>/dev/null; }

install_engine() {
    local packages=(docker.io) extra
    update_apt_index
    # Newer releases split the client and its BuildKit plugin from the engine.
    for extra in docker-cli docker-buildx; do
        if LC_ALL=C is_package_available $extra; then packages+=("$extra"); fi
    done
    if grep -qs Y /sys/module/apparmor/parameters/enabled; then packages+=(apparmor); fi
    install_packages "${packages[@]}"
}

start_engine() {
    local log=/var/log/tt-model-dockerd.log pidfile=/run/docker.pid pid attempt
    if [[ -d /run/systemd/system ]]; then
        systemctl start docker || exit_with_error "The Docker service did not start" "See \`journalctl -u docker\`."
        engine_message="The Docker service was started and is still running. To stop it: systemctl stop docker docker.socket"
        return
    fi
    # An engine that was killed leaves its pid file, and another process may have that pid by now.
    pid=$(cat $pidfile 2>/dev/null) || true
    if ! grep -qsx dockerd "/proc/${pid:-none}/comm"; then
        rm -f $pidfile
        # Published ports work without firewall rules, and builds use the host's network.
        (cd / && exec setsid dockerd --pidfile $pidfile --iptables=false --ip-masq=false --ip-forward=false) \
            </dev/null &>$log &
        pid=$!
        disown
    fi
    for ((attempt = 0; attempt < 240; attempt++)); do
        if is_engine_responding || [[ ! -d /proc/$pid && ! -e $pidfile ]]; then break; fi
        sleep 0.25
    done
    if ! is_engine_responding; then
        tail -n 5 $log >&2 || true
        exit_with_error "The Docker engine did not start" "Its log is $log. In a container it needs --privileged."
    fi
    engine_message="A Docker engine was started and is still running (log: $log). To stop it: kill \$(cat $pidfile)"
}

ensure_engine() {
    is_engine_responding && return
    if [[ $(docker version 2>&1) == *"ermission denied"* ]]; then
        exit_with_error "You do not have permission to use the Docker engine's socket" \
            "Run \`sudo usermod -aG docker \$USER\`, log in again, then run this again."
    fi
    if [[ ${DOCKER_HOST:-unix:///run/docker.sock} != unix://@(|/var)/run/docker.sock ]]; then
        has_program docker ||
            exit_with_error "A docker client is needed to connect to $DOCKER_HOST" "Install one, then run this again."
        exit_with_error "No Docker engine responds at $DOCKER_HOST" "Start it, or unset DOCKER_HOST."
    fi
    if ! has_program dockerd; then
        can_install_packages || exit_with_error "No Docker engine responds" \
            "Start yours, or install one (Debian and Ubuntu: \`sudo apt-get install docker.io\`, then \`sudo usermod -aG docker \$USER\` and log in again)."
        install_engine
    fi
    ((EUID == 0)) || exit_with_error "The Docker engine is not running" "Run \`sudo systemctl start docker\`, then run this again."
    log_step "Starting a Docker engine"
    start_engine
    log_step "$engine_message"
}

# ensure_base_image [--pull]: ensures that the engine has the base image, which both starters share, or else builds
# the local substitute that `tt-model package` falls back to. A registry is queried only with --pull.
ensure_base_image() {
    local base substitute suite directory status=0
    base=$(sed -n 's/^ *base_image: *//p' "$root/packages/$starter/tt-model.yaml")
    substitute=tt-model/base-${base//\//-}
    if docker image inspect "$base" &>/dev/null || docker image inspect "$substitute" &>/dev/null; then return; fi
    if [[ ${1:-} == --pull ]]; then
        log_step "Pulling $base"
        docker pull --quiet "$base" >&2 && return
    fi
    [[ $base == debian:* ]] || exit_with_error "The engine does not have $base" "Run \`docker pull $base\`, then run this again."
    log_step "Building $substitute from Debian's packages, in place of $base"
    ensure_programs mmdebstrap=mmdebstrap
    [[ -e /usr/share/keyrings/debian-archive-keyring.gpg ]] || install_packages debian-archive-keyring
    suite=${base#debian:}
    directory=$(mktemp -d)
    # mmdebstrap copies this machine's hostname and resolv.conf, which must not end up in a package.
    # shellcheck disable=SC2016
    mmdebstrap --quiet --variant=minbase --customize-hook='rm -f "$1/etc/hostname" "$1/etc/resolv.conf"' \
        "${suite%-slim}" "$directory/base.tar" &&
        docker import --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' \
            "$directory/base.tar" "$substitute" >/dev/null || status=$?
    rm -rf "$directory"
    ((status == 0)) || exit_with_error "The base image could not be built" \
        "It needs root and deb.debian.org. Or get $base with \`docker pull\` or \`docker load\`."
}

# Installs what the tests need to fetch Debian 13's Docker, and to run it, Podman and a kubelet in separate namespaces.
ensure_other_engines_can_start() {
    ensure_programs unshare=util-linux iptables=iptables newuidmap=uidmap
    [[ -e /usr/share/keyrings/debian-archive-trixie-stable.gpg ]] || ! has_program apt-get ||
        install_packages debian-archive-keyring
}
