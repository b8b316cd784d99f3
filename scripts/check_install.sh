#!/usr/bin/env bash
# Installs ampc in a fresh environment, from a wheel and then from the last commit by its git URL,
# and converts, compiles and trains with each from outside the checkout.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$root"/models/mlp.{onnx,npz} .
"${PYTHON:-python3}" -m venv env
unset PYTHONPATH

use_ampc() {
  env/bin/python -c 'import ampc, sys; assert ampc.__file__.startswith(sys.prefix), ampc.__file__'
  env/bin/ampc convert mlp.onnx -o "$1/mlp.onnx" --data mlp.npz --report "$1/convert.html"
  env/bin/ampc compile mlp.onnx -o "$1/step.onnx" --loss cross_entropy:logits
  env/bin/ampc train "$1/step.onnx" --data mlp.npz --steps 10 --report "$1/train.html"
  echo "ampc works as installed from $1"
}

env/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"
env/bin/pip install --quiet --no-compile dist/ampc-*.whl
use_ampc wheel

env/bin/pip uninstall --quiet --yes ampc
env/bin/pip install --quiet "git+$(env/bin/python -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root")"
use_ampc git
