#!/bin/sh
# Installs the wheel outside the checkout, on the oldest dependencies that it admits, and runs a job with it.
set -eu
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
export BATCHCTL_HOME="$scratch/home"
unset BATCHCTL_SERVER
batchctl=$scratch/venv/bin/batchctl
trap '[ ! -x "$batchctl" ] || "$batchctl" stop --kill; rm -rf "$scratch"' EXIT

scripts/dev.sh python -m pip wheel --quiet --no-deps --wheel-dir "$scratch" .
scripts/dev.sh python - >"$scratch/oldest.txt" <<'PYTHON'
import tomllib
with open("pyproject.toml", "rb") as file:
    print("\n".join(tomllib.load(file)["project"]["dependencies"]).replace(">=", "=="))
PYTHON
scripts/dev.sh python -m venv --without-pip "$scratch/venv"
scripts/dev.sh python -m pip --python "$scratch/venv/bin/python" install --quiet \
    --requirement "$scratch/oldest.txt" "$scratch"/batchctl-*.whl

cd "$scratch"
[ "$("$batchctl" run -- echo hello)" = hello ]
"$batchctl" status last --json | grep -q JOB_STATE_SUCCEEDED
"$batchctl" ls | grep -q SUCCEEDED
"$batchctl" submit --help | grep -q -e --cpus
"$scratch/venv/bin/python" - "$(BROWSER=true "$batchctl" web)" <<'PYTHON' | grep -q 'echo hello'
import sys, urllib.request as request
print(request.build_opener(request.ProxyHandler({})).open(sys.argv[1]).read().decode())
PYTHON
echo "The wheel works on the oldest dependencies."
