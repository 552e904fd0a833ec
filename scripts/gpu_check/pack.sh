# shellcheck shell=bash disable=SC2154 # gpu-check.sh sets $script and $here
# Sourced by gpu-check.sh: builds the programs, and packs them with all that the check needs.
# shellcheck source=scripts/common.sh
source "$here/common.sh"

readonly max_mebibytes=55
# Only families whose operators exist: an unknown one fails.
readonly case_folders=(../shared/cases/{fp8,recipes,mxfp8,attention,attention_options,paged,gated_delta,moe,loss})

# Copies a program and the libraries that it loads, but for CUDA's and the C library's own.
pack_program() {
  local from=$1 to=$folder/bin/$2 library
  local hosts_own='/(libcu|libnv|libnccl|ld-linux|lib(c|m|dl|rt|pthread)\.so)[^/]*$'
  strip -o "$to" "$from"
  # Unlike LD_LIBRARY_PATH, this keeps the packed libraries away from Python.
  patchelf --force-rpath --set-rpath "\$ORIGIN/../lib" "$to"
  while read -r library; do
    cp -L "$library" "$folder/lib/"
  done < <(ldd "$from" | awk '$3 ~ /^\// { print $3 }' | grep -vE "$hosts_own")
}

# The Python package must be built for the GPU host's torch, so it travels as sources.
pack_package() {
  local library
  library=$folder/lib/$(patchelf --print-soname "$build/libamaxis.so")
  strip -o "$library" "$build/libamaxis.so"
  patchelf --force-rpath --set-rpath "\$ORIGIN" "$library"
  mkdir "$folder/package"
  cd "$root" || return
  cp --parents -r adapters src/amaxis/*/*.h pyproject.toml tests/python tests/fixtures "$folder/package/"
}

pack_files() {
  cd "$root" || return
  cp -r "$script" "$here/gpu_check" "$folder/"
  cp --parents -r configs bench/*.py "$folder/"
  find tests -type f -regextype posix-extended ! -regex '.*(\.(cpp|cu|cuh|h|py)|/CMakeLists\.txt)' \
    -exec cp --parents -t "$folder" {} +
  local cases
  for cases in "${case_folders[@]}"; do
    [[ -d $cases ]] || continue
    mkdir -p "$folder/cases"
    cp -rL --no-preserve=mode "$cases" "$folder/cases/"
  done
  need_venv
  "$venv/bin/pip" download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
    --platform any --dest "$folder/wheels" -r bench/requirements-peers.txt ||
    say "could not download the peers' wheels, so those peers will not be timed"
}

# build_programs ARCHITECTURES TARGET...: empty architectures leave the tests' build as it is.
build_programs() {
  local architectures=$1
  shift
  find_toolkit || die "packing needs a CUDA toolkit"
  need pack
  if [[ -z $architectures ]] && has_test_configuration; then
    architectures=$(cached_setting AMAXIS_CUDA_ARCHITECTURES)
  fi
  configure_for_tests -DAMAXIS_CUDA=ON ${architectures:+"-DAMAXIS_CUDA_ARCHITECTURES=$architectures"}
  build_targets "$@"
}

pack() {
  local suffix='' architectures='' targets=(amaxis-command amaxis-tests) size
  while (($# > 0)); do
    case $1 in
      --emulated) suffix=-emulated targets=(amaxis-emulated amaxis-tests-emulated) ;;
      --architectures)
        [[ ${2:--} != -* ]] || usage
        architectures=$2
        shift
        ;;
      *) usage ;;
    esac
    shift
  done
  build_programs "$architectures" "${targets[@]}" amaxis_shared

  folder=$root/gpu-check
  rm -rf "$folder"
  mkdir -p "$folder"/{bin,lib,tests}
  pack_program "$build/bin/amaxis$suffix" amaxis
  pack_program "$build/bin/amaxis-tests$suffix" amaxis-tests
  pack_package
  pack_files
  (cd "$folder" && tar -czf programs.tar.gz --remove-files bin lib)

  size=$(du -sm --apparent-size "$folder" | cut -f 1)
  if [[ -n $suffix ]]; then
    touch "$folder/EMULATED" # it need not travel, and sanitized programs are large
    architectures="the emulator"
  else
    ((size < max_mebibytes)) || die "$folder holds $size MiB, and must stay under $max_mebibytes"
    architectures=$(cached_setting AMAXIS_CUDA_ARCHITECTURES)
  fi
  # Written last: `run` takes it as the sign of a whole folder.
  echo "$(git describe --always --abbrev=12 --dirty 2>/dev/null || echo unknown) for $architectures" \
    >"$folder/COMMIT"
  say "packed $size MiB for $architectures into $folder"
}
