# shellcheck shell=bash
# Sourced by the other scripts: installing packages, finding CUDA, and building.
# Everything here prints to standard error, which leaves standard output to the program.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
build=$root/build
venv=$build/venv
# Version 19 serves too, but takes three times as long, as it also walks the system's headers.
export AMAXIS_CLANG_TIDY=${AMAXIS_CLANG_TIDY:-clang-tidy-22}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "error: $*"; exit 1; }

# Each group's Debian packages, with a way to tell whether the machine has each from any source.
list_packages() {
  awk -v groups=" $* " 'index(groups, " " $1 " ") { print $2, $3, $4 }' <<LIST
build     g++                   command  c++
build     cmake                 command  cmake
build     ninja-build           command  ninja
build     libcli11-dev          header   CLI/CLI.hpp
build     libeigen3-dev         header   eigen3/Eigen/Core
build     libfmt-dev            header   fmt/core.h
build     libhwy-dev            header   hwy/highway.h
build     libxxhash-dev         header   xxhash.h
build     nlohmann-json3-dev    header   nlohmann/json.hpp
ranks     libopenmpi-dev        command  mpicxx
ranks     openmpi-bin           command  mpirun
test      libgtest-dev          header   gtest/gtest.h
test      git                   command  git
test      python3               command  python3
emulator  libboost-context-dev  library  libboost_context.so
python    python3-venv          python   ensurepip
python    python3-dev           pyheader Python.h
lint      clang-format-19       command  clang-format-19
lint      $AMAXIS_CLANG_TIDY    command  $AMAXIS_CLANG_TIDY
lint      shellcheck            command  shellcheck
pack      patchelf              command  patchelf
LIST
}

is_present() {
  local kind=$1 name=$2
  case $kind in
    command) command -v "$name" ;;
    header) printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$name" | c++ -x c++ -E - ;;
    library) [[ $(c++ -print-file-name="$name") == /* ]] ;;
    python) python3 -c "import $name" ;;
    pyheader) [[ -f $(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/$name ]] ;;
  esac >/dev/null 2>&1
}

# need GROUP...: installs the groups' missing packages on Debian and Ubuntu, and names them elsewhere.
need() {
  local package kind name missing=() as_root=()
  while read -r package kind name; do
    is_present "$kind" "$name" || missing+=("$package")
  done < <(list_packages "$@")
  ((${#missing[@]} > 0)) || return 0

  if ! command -v apt-get >/dev/null; then
    say "not found, by their Debian names: ${missing[*]}"
    say "install them with this system's package manager; trying to go on without"
    return 0
  fi
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "run as root: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing missing packages: ${missing[*]}"
  local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  # One broken source fails the update, although the packages may come from another.
  "${apt[@]}" update >&2 || say "apt-get update failed; using the package lists as they are"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" </dev/null >/dev/null ||
    die "could not install ${missing[*]}"
}

# Makes the Python environment that holds pip and the Python linters.
need_venv() {
  [[ -x $venv/bin/pip ]] && return
  need python
  python3 -m venv "$venv"
}

# need_wheels FOLDER REQUIREMENT...: unpacks wheels there, once, without their dependencies.
need_wheels() {
  local folder=$1
  shift
  [[ ! -d $folder ]] || return 0
  need_venv
  "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile \
    --only-binary :all: --target "$folder" "$@" >&2
}

# Points AMAXIS_TORCH_PYTHON at a Python with PyTorch and transformers, unless it names one already.
need_torch() {
  [[ -z ${AMAXIS_TORCH_PYTHON:-} ]] || return 0
  AMAXIS_TORCH_PYTHON=$build/torch-venv/bin/python
  need python
  [[ -x $build/torch-venv/bin/pip ]] || python3 -m venv "$build/torch-venv"
  say "installing PyTorch and transformers, about 6 GB once"
  "$AMAXIS_TORCH_PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile \
    -r "$root/scripts/requirements-torch.txt" >&2
}

# Succeeds if there is a CUDA toolkit that can build amaxis, and points CUDACXX at it.
find_toolkit() {
  local nvcc major
  nvcc=$(command -v "${CUDACXX:-nvcc}" || command -v /usr/local/cuda/bin/nvcc) || return 1
  major=$("$nvcc" --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
  if ((${major:-0} < 12)); then
    say "building without CUDA: $nvcc is older than CUDA 12"
    return 1
  fi
  export CUDACXX=$nvcc
}

# The compute capabilities of this machine's supported GPUs, such as 89, one on each line.
gpu_capabilities() {
  { nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null || true; } |
    tr -d . | awk '/^[0-9]+$/ && $1 >= 80' | sort -un
}

# Those GPUs as a value for AMAXIS_CUDA_ARCHITECTURES, after find_toolkit. A driver that is older
# than the toolkit cannot compile its PTX, so that is only for a GPU that nvcc does not know.
gpu_architectures() {
  local known capability
  known=$("$CUDACXX" --list-gpu-code)
  for capability in $(gpu_capabilities); do
    if ((capability == 90)); then
      echo 90a-real
    elif grep -qx "sm_$capability" <<<"$known"; then
      echo "$capability-real"
    elif ((capability < 90)); then
      echo 80-real
    else
      echo 90-virtual
    fi
  done | uniq | paste -sd ';'
}

cached_setting() { sed -n "s/^$1:[A-Z]*=//p" "$build/CMakeCache.txt" 2>/dev/null || true; }

# Whether build/ is set up for the tests. A folder copied from another checkout is not.
has_test_configuration() {
  [[ -f $build/CTestTestfile.cmake && $(cached_setting AMAXIS_TESTS) == ON &&
    $(cached_setting CMAKE_HOME_DIRECTORY) -ef $root ]]
}

# Scripts that are started together take turns in build/.
with_build_lock() {
  mkdir -p "$build"
  flock "$build/.lock" "$@"
}

# configure [CMAKE_OPTION...]: silent unless it fails.
configure() {
  local options=("$@") output version
  version=$(cmake --version | awk 'NR == 1 { print $3 }')
  sort -CV <<<$'3.25\n'"$version" ||
    die "CMake $version is too old: amaxis needs CMake 3.25, g++ 12, fmt 9 and Highway 1.0.3," \
      "as in Debian 12 and Ubuntu 24.04"
  [[ $(cached_setting CMAKE_HOME_DIRECTORY) -ef $root ]] || options+=(--fresh -G Ninja)
  output=$(with_build_lock cmake -S "$root" -B "$build" "${options[@]}" 2>&1) && return
  printf '%s\n' "$output" >&2
  die "CMake could not configure $build"
}

# configure_for_tests [CMAKE_OPTION...]: everything, for all GPUs if there is a toolkit.
configure_for_tests() {
  local cuda=OFF groups=(build ranks test)
  if find_toolkit; then
    cuda=ON
    groups+=(emulator)
  fi
  need "${groups[@]}"
  configure -DAMAXIS_TESTS=ON -DAMAXIS_CUDA=$cuda -UAMAXIS_CUDA_ARCHITECTURES "$@"
}

# build_targets TARGET...
build_targets() {
  with_build_lock cmake --build "$build" --target "$@" \
    --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" >&2
}
