#!/bin/bash
# The `compiled` stage. A change to this file makes every author compile again.
set -euo pipefail
exec 2>&1
# shellcheck source=/dev/null
. /.tt-host-env

echo "tt-model: source.tt_metal"
cd /opt/tt-metal

# CMake reads the version from git, and setup.py rejects an editable install outside a repository.
export GIT_{AUTHOR,COMMITTER}_{NAME=tt-model,EMAIL=,DATE=2000-01-01T00:00:00Z}
git -c init.defaultBranch=main init --quiet
git commit --quiet --allow-empty --message tt-metal
git tag --annotate --message tt-metal -- "$(</.tt/version/describe)"

# BuildKit truncates a step's log at a megabyte, which the list of installed headers would exceed.
CCACHE_DIR=/ccache CCACHE_MAXSIZE=20G ./build_metal.sh --enable-ccache --cpm-source-cache /cpm 2>&1 |
    sed --unbuffered --regexp-extended '/^-- (Installing|Up-to-date): /d'
