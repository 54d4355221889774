#!/bin/sh
# Installs into .tools/ the outside programs and clients that the tests and CI use.
set -eu
cd "$(dirname "$0")/.."

from_conda_forge() {
    prefix=$PWD/.tools/$1
    shift
    for program; do
        [ -x "$prefix/bin/$program" ] && continue
        conda=$(command -v micromamba || command -v mamba || command -v conda) || {
            echo "error: $program comes from conda-forge. Install micromamba, mamba or conda." >&2
            exit 1
        }
        "$conda" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$@"
    done
}

from_conda_forge conda grpcurl buf
from_conda_forge apptainer apptainer

# The tests' image is made of a static BusyBox. Podman and Docker's client check the flags that we give them.
missing=
command -v busybox >/dev/null && ! ldd "$(command -v busybox)" >/dev/null 2>&1 || missing="$missing busybox-static"
command -v podman >/dev/null || missing="$missing podman catatonit"
command -v docker >/dev/null || missing="$missing docker"
if [ -n "$missing" ]; then
    command -v apt-get >/dev/null || {
        echo "error: the tests need$missing. Install them, as this script knows only apt." >&2
        exit 1
    }
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    # Where Debian has the client alone, that will do.
    client=$(apt-cache show docker-cli >/dev/null 2>&1 && echo docker-cli || echo docker.io)
    # shellcheck disable=SC2046
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes -qq --no-install-recommends \
        $(echo "$missing" | sed "s/docker$/$client/")
fi

# The browser in which the dashboard is tested. It is the one thing that goes outside .tools/.
if ! command -v chromium >/dev/null && ! command -v chromium-browser >/dev/null && ! command -v google-chrome >/dev/null; then
    if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null
    else
        echo "warning: the dashboard's tests need Chromium. Install it, as with: sudo apt-get install chromium" >&2
    fi
fi

# The generated clients of SkyPilot and Qwak. The tests load only those files, so no dependency is needed.
for wheel in skypilot==0.14.1 frogml-core==0.0.121; do
    target=.tools/${wheel%==*}
    [ -d "$target" ] || scripts/dev.sh python -m pip install --quiet --no-deps --no-compile \
        --ignore-requires-python --target "$target" "$wheel"
done

# The packages of the example client for Node.js.
if command -v npm >/dev/null; then
    [ -d examples/node/node_modules ] || npm --prefix examples/node ci --silent --no-audit --no-fund
else
    echo "warning: the test of examples/node needs Node.js 20 and npm." >&2
fi
