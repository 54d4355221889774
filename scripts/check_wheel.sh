#!/bin/sh
# Installs the wheel outside the checkout, and runs a job and a cancel with it: first on this Python with the oldest
# dependencies that it admits, then on conda-forge's newest, which is built without some functions that Debian's has.
# scripts/install_peers.sh installs that one.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
scratch=$(mktemp -d)
unset BATCHCTL_SERVER PYTHONDONTWRITEBYTECODE
batchctl=
trap '[ ! -x "$batchctl" ] || "$batchctl" stop --kill; rm -rf "$scratch"' EXIT

# check NAME PYTHON [ARGUMENT OF `uv pip install`...]
check() {
    venv=$scratch/$1 python=$2
    shift 2
    export BATCHCTL_HOME="$venv/home"
    "$python" -m venv --without-pip "$venv"
    "$root/scripts/dev.sh" uv pip install --quiet --python "$venv" "$@" "$scratch"/batchctl-*.whl
    batchctl=$venv/bin/batchctl

    [ "$("$batchctl" run -- echo hello)" = hello ]
    "$batchctl" status last --json | grep -q JOB_STATE_SUCCEEDED
    "$batchctl" ls | grep -q SUCCEEDED
    "$batchctl" submit --help | grep -q -e --cpus
    "$venv/bin/python" - "$(BROWSER=true "$batchctl" web)" <<'PYTHON' | grep 'echo hello' >/dev/null
import sys, urllib.request as request
print(request.build_opener(request.ProxyHandler({})).open(sys.argv[1]).read().decode())
PYTHON

    mkfifo "$venv/child"
    job=$("$batchctl" submit -c "setsid sleep 600 & echo \$! > '$venv/child'; wait")
    child=$(timeout 60 cat "$venv/child")
    "$batchctl" cancel "$job"
    "$batchctl" wait "$job" --timeout 60s || [ $? = 103 ]
    "$batchctl" status "$job" --json | grep -q JOB_STATE_CANCELLED
    [ ! -e "/proc/$child" ]

    "$batchctl" stop --kill
    batchctl=
}

scripts/dev.sh uv build --quiet --wheel --out-dir "$scratch" .
scripts/dev.sh python - >"$scratch/oldest.txt" <<'PYTHON'
import tomllib
with open("pyproject.toml", "rb") as file:
    print("\n".join(tomllib.load(file)["project"]["dependencies"]).replace(">=", "=="))
PYTHON

cd "$scratch"
check oldest "$root/.venv/bin/python" --requirement oldest.txt
echo "The wheel works on the oldest dependencies."
check conda "$root/.tools/python/bin/python"
echo "The wheel works on conda-forge's $("$root/.tools/python/bin/python" --version)."
