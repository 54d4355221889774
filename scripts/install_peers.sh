#!/bin/sh
# Installs the outside programs and clients that the tests and CI use: Debian's into the system, the rest into .tools/.
set -eu
cd "$(dirname "$0")/.."

has() {
    command -v "$1" >/dev/null
}

from_conda_forge() {
    prefix=$PWD/.tools/$1
    shift
    for program; do
        [ "$program" = seaweedfs ] && program=weed
        [ -x "$prefix/bin/$program" ] && continue
        conda=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "error: $program comes from conda-forge. Install micromamba, mamba or conda." >&2
            exit 1
        }
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
    done
}

# The tests' image is made of a static BusyBox. Podman and Docker's client check the flags that we give them. The
# dashboard is tested in Chromium, and `ip` gives each Ray a network with nothing but loopback.
from_debian() {
    missing=
    has busybox && ! ldd "$(command -v busybox)" >/dev/null 2>&1 || missing="$missing busybox-static"
    has podman || missing="$missing podman catatonit"
    has chromium || has chromium-browser || has google-chrome || missing="$missing chromium fonts-dejavu-core"
    has ip || missing="$missing iproute2"
    has curl || missing="$missing curl"
    has docker || missing="$missing docker"
    [ -n "$missing" ] || return 0
    has apt-get || {
        echo "error: the tests need$missing. Install them, as this script knows only apt." >&2
        exit 1
    }
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    # Where Debian has the client alone, that will do.
    client=$(apt-cache show docker-cli >/dev/null 2>&1 && echo docker-cli || echo docker.io)
    # shellcheck disable=SC2046
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends \
        $(echo "$missing" | sed "s/docker$/$client/") >/dev/null
}

# The generated clients of SkyPilot and Qwak. The tests load only those files, so no dependency is needed.
from_pypi() {
    for wheel in skypilot==0.14.1 frogml-core==0.0.121; do
        target=.tools/${wheel%==*}
        [ -d "$target" ] || scripts/dev.sh python -m pip install --quiet --no-deps --no-compile \
            --ignore-requires-python --target "$target" "$wheel"
    done
}

# The tools that the tests run against our Slurm commands. docs/guides/slurm.md names these versions.
slurm_clients() {
    venv=.tools/slurm-clients
    [ -x $venv/bin/snakemake ] && return
    scripts/dev.sh python -m venv --without-pip $venv
    scripts/dev.sh uv pip install --quiet --python $venv submitit==1.5.4 hydra-core==1.3.8 \
        hydra-submitit-launcher==1.2.0 dask==2026.11.0 dask-jobqueue==0.9.0 parsl==2026.11.30 snakemake==9.27.2 \
        snakemake-executor-plugin-slurm==2.8.0 snakemake-executor-plugin-slurm-jobstep==0.6.1
}

from_npm() {
    if has npm; then
        [ -d examples/node/node_modules ] || npm --prefix examples/node ci --silent --no-audit --no-fund
    else
        echo "warning: the test of examples/node needs Node.js 20 and npm." >&2
    fi
}

# Side by side, as each spends much of its time waiting for downloads.
(from_conda_forge conda grpcurl buf && from_conda_forge apptainer apptainer && from_conda_forge seaweedfs seaweedfs &&
    from_conda_forge python python pip) &
conda=$!
from_debian &
debian=$!
from_npm &
npm=$!
from_pypi
slurm_clients
for installer in $conda $debian $npm; do
    wait "$installer"
done
