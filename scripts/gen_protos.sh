#!/bin/sh
# Generates the stubs in src/ from proto/. With --check, only fails if they are stale.
#
# Stubs refuse to load on a protobuf or grpcio older than their generator, so the generator is pinned
# to the lower bounds in pyproject.toml and has an environment of its own. It needs Python 3.11 to 3.13.
set -eu
cd "$(dirname "$0")/.."
toolchain="grpcio-tools==1.66.2 mypy-protobuf==3.6.0 protobuf==5.27.2 setuptools==75.1.0"
venv=$PWD/.tools/protoc

if [ "$(cat "$venv/installed" 2>/dev/null)" != "$toolchain" ]; then
    "${PYTHON:-python3}" -m venv --clear --without-pip "$venv"
    scripts/dev.sh uv pip install --quiet --python "$venv" --only-binary :all: $toolchain
    echo "$toolchain" >"$venv/installed"
fi

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
PATH=$venv/bin:$PATH "$venv/bin/python" -m grpc_tools.protoc --proto_path=proto \
    --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" --mypy_grpc_out="quiet:$out" \
    proto/batchctl/v1/*.proto proto/batchctl/jobs/v1/*.proto
# A file that defines no service gets an empty gRPC module.
for proto in $(cd proto && grep -rL '^service ' batchctl); do
    rm "$out/${proto%.proto}"_pb2_grpc.py*
done
touch "$out/batchctl/v1/__init__.py" "$out/batchctl/jobs/__init__.py" "$out/batchctl/jobs/v1/__init__.py"

for package in v1 jobs; do
    if [ "${1:-}" = --check ]; then
        diff -r -x __pycache__ "$out/batchctl/$package" "src/batchctl/$package" || {
            echo "error: the stubs are stale. Run scripts/gen_protos.sh and commit the result." >&2
            exit 1
        }
    else
        rm -rf "src/batchctl/$package"
        cp -r "$out/batchctl/$package" src/batchctl/
    fi
done
