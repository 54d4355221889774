#!/bin/sh
# Runs its arguments in the project's virtual environment, which it makes on first use.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv

if [ $# -eq 0 ]; then
    echo "usage: scripts/dev.sh COMMAND [ARG...], for example: scripts/dev.sh pytest" >&2
    exit 2
fi

find_python() {
    for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            return
        fi
    done
    echo "error: found no Python 3.11 or later. Install one, or name it in \$PYTHON." >&2
    exit 1
}

make_venv() {
    find_python
    "$python" -m venv --clear --without-pip "$venv"
    # Debian ships Python without ensurepip; a pip outside the environment can stand in for it.
    "$venv/bin/python" -m ensurepip >/dev/null 2>&1 ||
        "$python" -m pip --python "$venv/bin/python" install --quiet pip || {
        echo "error: $python cannot install pip. On Debian and Ubuntu, install python3-venv." >&2
        exit 1
    }
}

export UV_SYSTEM_CERTS=1 # Trust the machine's certificates, as pip does.

# uv is many times faster than pip. pip steps in where only it knows the way to the packages, as with a mirror in pip.conf.
install() {
    "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" "$@" ||
        "$venv/bin/python" -m pip install --quiet "$@"
}

# Of all that is installed, only batchctl and what it needs are compiled at once. Python compiles the rest on first use.
unset PYTHONDONTWRITEBYTECODE

wanted="$root $(cksum <"$root/pyproject.toml")"
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$wanted" ]; then
    echo "Setting up $venv ..." >&2
    make_venv >&2
    "$venv/bin/python" -m pip install --quiet --only-binary :all: uv==0.14.0 >&2
    install --editable "$root" --compile >&2
    "$venv/bin/python" -m compileall -q -j0 "$root/src" >&2
    install --editable "$root[test,lint]" >&2
    echo "$wanted" >"$venv/installed"
fi

VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH exec "$@"
