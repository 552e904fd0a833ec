#!/usr/bin/env bash
# Makes a wheel from the objects in build/, installs it in a new environment outside the checkout,
# and runs the package's tests there. scripts/torch.sh calls it.
# Usage: test_wheel.sh PYTHON_WITH_TORCH [pytest options]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/../../scripts/common.sh"
python=$1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

settings=()
for name in AMAXIS_CUDA AMAXIS_CUDA_ARCHITECTURES AMAXIS_MPI AMAXIS_NCCL; do
  settings+=("--config-settings=cmake.define.$name=$(cached_setting $name)")
done
launcher="$root/tests/package/copy_object.sh;$build"
CMAKE_CXX_COMPILER_LAUNCHER=$launcher CMAKE_CUDA_COMPILER_LAUNCHER=$launcher \
  "$python" -m pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-deps \
  "${settings[@]}" "$root"

# The environment borrows torch and the tests' other packages, which are gigabytes.
site_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$python" -m venv --without-pip environment
site_of "$python" >"$(site_of environment/bin/python)/borrowed.pth"
environment/bin/python -m pip install --quiet --disable-pip-version-check --no-index --no-deps \
  --ignore-installed amaxis-*.whl
package=$(site_of environment/bin/python)/amaxis
if grep -rIl -F "$root" "$package" || readelf -d environment/bin/amaxis "$package"/_C.*.so | grep -F "$root"; then
  die "the wheel names the checkout"
fi

export PATH=$scratch/environment/bin:$PATH
python -m pytest --quiet "$root/tests/python" "${@:2}"
python "$root/bench/converted_llama.py" --small
