#!/usr/bin/env bash
# Installs PyTorch and transformers under build/, builds the libtorch adapter and the Python package,
# and runs the tests that need them. AMAXIS_TORCH_PYTHON names a Python that has all of
# scripts/requirements-torch.txt already.
# Usage: scripts/torch.sh [CMake options]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

need_torch
python=$AMAXIS_TORCH_PYTHON
libtorch=$(dirname "$("$python" -c 'from importlib.util import *; print(find_spec("torch").origin)')")
export PYTHONPYCACHEPREFIX=$build/pycache # torch is installed without bytecode
unset PYTHONDONTWRITEBYTECODE

options=(-DAMAXIS_TORCH=ON -DAMAXIS_PYTHON=ON "-DPython_EXECUTABLE=$(command -v "$python")" "$@")
if has_test_configuration; then configure "${options[@]}"; else configure_for_tests "${options[@]}"; fi
build_targets all

export AMAXIS_BIN=$build/bin AMAXIS_LAYER_CASES=$build/layer-cases OMP_WAIT_POLICY=passive
say "the adapter and its example"
ctest --test-dir "$build" --output-on-failure --no-tests=error -R '^(torch|cli-examples)$'
"$root/tests/package/test_package.sh" torch "$libtorch"

say "the layers against transformers' modules, and MXFP8 against torchao"
cd "$root/tests"
rm -rf "$AMAXIS_LAYER_CASES"
torchao=$(grep '^torchao==' "$root/bench/requirements-peers.txt")
need_wheels "$build/${torchao/==/-}" "$torchao" # kept apart, or transformers would import it
PYTHONPATH=$build/${torchao/==/-} "$python" torch/layer_cases.py "$AMAXIS_LAYER_CASES"
for program in "$AMAXIS_BIN"/amaxis-tests{,-emulated}; do
  [[ ! -x $program ]] || "$program" --gtest_brief=1 --gtest_filter='Transformers*:Torchao*'
done

say "the Python package, from a wheel"
PYTHONPATH=$build/${torchao/==/-} package/test_wheel.sh "$python"

say "fine-tuning and exporting a Llama"
cd finetune
"$python" -m unittest discover
