#!/bin/sh
# Installs into .tools/ the outside programs and clients that the tests and CI use.
set -eu
cd "$(dirname "$0")/.."

# grpcurl and buf, from conda-forge.
if [ ! -x .tools/conda/bin/grpcurl ] || [ ! -x .tools/conda/bin/buf ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "error: grpcurl and buf come from conda-forge. Install micromamba, mamba or conda." >&2
        exit 1
    }
    "$conda" create --yes --quiet --prefix "$PWD/.tools/conda" --override-channels -c conda-forge grpcurl buf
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
