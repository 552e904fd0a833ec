#!/usr/bin/env bash
# Tests prebuilt programs on a GPU host that has no network. See docs/gpu_check.md.
#   scripts/gpu-check.sh pack [--emulated]   on the build host: fills gpu-check/
#   scripts/gpu-check.sh run                 on the GPU host; or gpu-check/gpu-check.sh run
set -euo pipefail
script=$(readlink -f "$0")
here=$(dirname "$script")

readonly max_mebibytes=55
readonly max_seconds=460 # for all steps together, whatever their own limits add up to
readonly attention_operators=attention,paged_attention,paged_mla

# ---- The steps, most informative first ----

run_steps() {
  local amaxis=$folder/bin/amaxis tests=("$folder/bin/amaxis-tests" --gtest_brief=1)
  local check=("$amaxis" check --device cuda) bench=("$amaxis" bench --device cuda)
  local peers=(python3 "$folder/bench/peers.py" --amaxis "$amaxis" --device cuda --rounds 1)
  local train=("$amaxis" train --recipe "$folder/configs/delayed.json" --steps 40 --sample 0)
  if [[ -f $folder/EMULATED ]]; then
    head -c 4000 "$script" >"$scratch/text"
    train+=(--data "$scratch/text" --blocks attention --width 32 --batch 2 --length 16 --lr 0.003)
    bench+=(--small)
    peers+=(--small --torch-device cpu)
  else
    train+=(--heads 2) # of 128, which all the Hopper kernels take
  fi

  # step NAME SECONDS JUDGE COMMAND...
  step "devices" 15 judge_devices "$amaxis" devices
  cp "$step_log" "$scratch/devices"
  start_compiling_peers
  test_steps
  hopper_steps
  timing_steps
  sanitizer_steps
  only_if has_python hopper_runs step "Hopper training step" 60 judge_peers \
    "${peers[@]}" --cuda-kernels hopper 'train_step*'
}

test_steps() {
  step "wrapper tests" 20 judge_tests "${tests[@]}" '--gtest_filter=CudaWrappers*'
  step "GPU tests" 70 judge_tests "${tests[@]}" \
    '--gtest_filter=*/cuda:Cuda*-CudaWrappers*:CudaHopper*:Hopper/*'
  step "generated cases" 70 judge_cases "${check[@]}"
  only_if has_cases step "case files" 20 judge_cases "${check[@]}" "$folder/cases"
  step "training on the CPU" 30 judge_training "${train[@]}" --device cpu --log "$scratch/cpu"
  step "training on the GPU" 20 judge_gpu_training "${train[@]}" --device cuda --log "$scratch/cuda"
  step "training as a graph" 20 judge_graph_training \
    "${train[@]}" --device cuda --graph --log "$scratch/graph"
}

# Attention and the delta rule run apart. Once one has hung, its later steps are skipped.
hopper_steps() {
  local hopper=("${check[@]}" --cuda-kernels hopper) cases=$folder/cases
  only_if has_hopper step "Hopper wrapper tests" 10 judge_tests "${tests[@]}" \
    '--gtest_filter=CudaHopper*'

  only_if has_hopper step "Hopper attention: generated" 20 judge_hopper_cases \
    "${hopper[@]}" --op "$attention_operators"
  only_if attention_runs has_cases step "Hopper attention: files" 10 judge_hopper_cases \
    "${hopper[@]}" "$cases/attention" "$cases/paged"
  only_if attention_runs step "Hopper attention: tests" 30 judge_tests "${tests[@]}" \
    '--gtest_filter=Hopper/*-*Delta*'

  only_if has_hopper step "Hopper delta: generated" 20 judge_hopper_cases \
    "${hopper[@]}" --op gated_delta
  only_if delta_runs has_cases step "Hopper delta: files" 10 judge_hopper_cases \
    "${hopper[@]}" "$cases/gated_delta"
  only_if delta_runs step "Hopper delta: tests" 30 judge_tests "${tests[@]}" \
    '--gtest_filter=Hopper/*Delta*'

  only_if hopper_runs step "Hopper training" 15 judge_hopper_training \
    "${train[@]}" --device cuda --cuda-kernels hopper --log "$scratch/hopper"
}

timing_steps() {
  local attention=(--hopper-limit 15) delta=(--hopper-limit 15)
  attention_runs >/dev/null || attention=(--cuda-kernels mma)
  delta_runs >/dev/null || delta=(--cuda-kernels mma)
  stop_background_jobs
  if ! has_python >/dev/null; then
    step "benchmarks" 120 judge_benchmarks "${bench[@]}"
    only_if hopper_runs step "Hopper benchmarks" 20 judge_benchmarks "${bench[@]}" \
      --cuda-kernels hopper attention_forward attention_backward gated_delta kda
    return
  fi
  step "peers: attention" 60 judge_peers "${peers[@]}" "${attention[@]}" 'attention*' 'paged*'
  step "peers: FP8" 70 judge_peers "${peers[@]}" copy 'quantize*' scaled_mm 'linear*' mlp
  step "peers: training step" 80 judge_peers "${peers[@]}" --cuda-kernels mma 'train_step*'
  step "peers: delta rule" 120 judge_peers "${peers[@]}" "${delta[@]}" 'gated_delta*' 'kda*'
}

sanitizer_steps() {
  local tool sanitize
  for tool in memcheck racecheck; do
    sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 9 "${check[@]}" --small)
    only_if has_sanitizer step "$tool" 40 judge_sanitizer "${sanitize[@]}"
    only_if has_sanitizer attention_runs step "Hopper attention: $tool" 20 judge_sanitizer \
      "${sanitize[@]}" --cuda-kernels hopper --op "$attention_operators"
    only_if has_sanitizer delta_runs step "Hopper delta: $tool" 20 judge_sanitizer \
      "${sanitize[@]}" --cuda-kernels hopper --op gated_delta
  done
}

# Triton takes minutes to compile the peers, so idle cores fill its cache during the tests. How
# these runs tune their kernels on a shared GPU is not kept.
start_compiling_peers() {
  [[ -d $scratch/site && ! -f $folder/EMULATED ]] || return 0
  [[ $(nvidia-smi --query-gpu=compute_mode --format=csv,noheader 2>&1) == Default* ]] || return 0
  local name
  for name in gated_delta kda linear; do
    FLA_CACHE_RESULTS=0 TORCHINDUCTOR_CACHE_DIR=$scratch/inductor timeout "$max_seconds" \
      "${peers[@]}" --cuda-kernels mma "$name" >/dev/null 2>&1 </dev/null &
  done
}

stop_background_jobs() {
  jobs -pr | xargs -r kill 2>/dev/null || true
  wait
}

# ---- What a step needs. Each prints why it is missing ----

has_cases() { [[ -d $folder/cases ]] || ! echo "no cases were packed"; }
has_python() { command -v python3 >/dev/null || ! echo "python3 is not installed"; }
has_hopper() {
  head -n 1 "$scratch/devices" | grep -q 'capability 9\.0' || ! echo "needs compute capability 9.0"
}
never_hung() { ! grep -qE "^Hopper $1: .* TIMEOUT " "$scratch/rows" || ! echo "Hopper $1 timed out"; }
attention_runs() { has_hopper && never_hung attention; }
delta_runs() { has_hopper && never_hung delta; }
hopper_runs() { attention_runs && delta_runs; }
has_sanitizer() {
  [[ ! -f $folder/EMULATED ]] || ! echo "the emulator is no GPU" || return
  command -v compute-sanitizer >/dev/null || ! echo "compute-sanitizer is not installed"
}

# ---- Judges read a step's output in $step_log, and print a note for the summary ----
# A step passes if both its command and its judge succeed. A judge may also return $skipped.

readonly skipped=77

judge_devices() { sed -n 's/^cuda  *[0-9]*  *//p' "$step_log" | head -n 1 | grep . || ! echo "no GPU"; }

judge_tests() {
  # GoogleTest succeeds when all of its tests were skipped, or none was chosen.
  grep -E '^\[  (PASSED|SKIPPED|FAILED) +\] [0-9]+ test' "$step_log" | tr -d '[].' | xargs
  grep -qE '^\[  PASSED  \] [1-9]' "$step_log" && ! grep -q 'no GPU' "$step_log"
}

judge_cases() { grep -E '^[0-9]+ passed, [0-9]+ failed$' "$step_log"; }

judge_hopper_cases() {
  local count
  count=$(grep -c '^pass .*_hopper[],]' "$step_log")
  echo "$(judge_cases); $count passed through Hopper kernels"
  ((count > 0))
}

judge_sanitizer() {
  if grep -q 'Device not supported' "$step_log"; then
    echo "compute-sanitizer refuses this card"
    return $skipped
  fi
  sed -n 's/^=* \(.*SUMMARY.*\)/\1/p' "$step_log" | tail -n 1 | grep .
}

validation_loss() { sed -n 's/.*"validation_loss": *\([0-9][0-9.]*\).*/\1/p' "$scratch/$1"; }

# Guessing bytes costs ln 256 = 5.5.
judge_training() {
  awk -v loss="$(validation_loss cpu)" 'BEGIN {
    printf "validation loss %.4f\n", loss; exit !(loss > 0 && loss < 5) }'
}

is_near_the_cpu() {
  awk -v loss="$(validation_loss "$1")" -v cpu="$(validation_loss cpu)" 'BEGIN {
    printf "validation loss %.4f; must be within 2%% of the CPU\n", loss
    exit !(loss > 0.98 * cpu && loss < 1.02 * cpu) }'
}

judge_gpu_training() { is_near_the_cpu cuda; }
judge_hopper_training() { is_near_the_cpu hopper; }

losses() { grep -oE '"(validation_)?loss": *[^,}]*' "$scratch/$1"; }

judge_graph_training() {
  local plain
  plain=$(losses cuda) && [[ $(losses graph) == "$plain" ]] ||
    ! echo "the losses differ from the plain run's" || return
  echo "all $(wc -l <<<"$plain") losses equal the plain run's"
}

judge_benchmarks() { cat "$step_log" >>"$scratch/tables"; }

# A missed target is a result, not a failure.
judge_peers() {
  sed -n '/^benchmark /,$p' "$step_log" >>"$scratch/tables"
  awk '/ met$/ { met++ } / missed$/ { missed++ } / (did not run|not installed)$/ { absent++ } END {
    printf "%d targets met, %d missed; %d peers did not run\n", met, missed, absent }' "$step_log"
}

# ---- Running ----

# record NAME RESULT SECONDS NOTE
record() {
  [[ $2 == pass || $2 == skipped ]] || failures=$((failures + 1))
  printf '%-28s %-9s %7s  %s\n' "$@" | tee -a "$scratch/rows"
}

# only_if NEED... step NAME ...
only_if() {
  local reason=
  while [[ $1 != step ]]; do
    [[ -n $reason ]] || reason=$("$1") || true
    shift
  done
  if [[ -n $reason ]]; then record "$2" skipped 0 "$reason"; else "$@"; fi
}

step() {
  local name=$1 limit=$2 judge=$3 start=$SECONDS status=0 verdict=0 result=FAIL note
  shift 3
  ((limit <= max_seconds - start)) || limit=$((max_seconds - start))
  if ((limit <= 0)); then
    record "$name" TIMEOUT 0 "no time was left"
    return
  fi

  # In the background, so that a signal reaches the trap at once.
  timeout --kill-after=2 "$limit" "$@" >"$step_log" 2>&1 </dev/null &
  wait $! || status=$?
  { printf '\n==== %s: %s\n' "$name" "$*" && head -c 1000000 "$step_log"; } >>"$out/log.txt"

  note=$("$judge" 2>/dev/null) || verdict=$?
  if ((verdict == skipped)); then
    result=skipped
  elif ((status == 0 && verdict == 0)); then
    result=pass
  elif ((status != 0 && SECONDS - start >= limit)); then
    result=TIMEOUT
  elif ((status != 0)); then
    note="exit status $status${note:+; $note}"
  fi
  record "$name" "$result" $((SECONDS - start)) "$note"
  [[ $result == pass || $result == skipped ]] ||
    { grep -v '^pass ' "$step_log" || true; } | tail -n 12 | cut -c 1-160 | sed 's/^/    /'
}

# PyTorch's own CUDA libraries come first, so that amaxis and its peers use the same cuBLASLt.
find_cuda_libraries() {
  local folders=
  if [[ -d $torch_site/nvidia ]]; then
    folders=$(find "$torch_site/nvidia" -maxdepth 2 -type d -name lib -printf '%p:')
  fi
  export LD_LIBRARY_PATH=$folders${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
  export PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
}

run() {
  folder=$here
  [[ -f $folder/COMMIT ]] || folder=$(dirname "$here")/gpu-check
  [[ -f $folder/COMMIT ]] || { echo "nothing is packed in $folder: run 'pack' first" >&2 && exit 1; }
  mkdir -p "${OUT:=$folder/results}"
  out=$(readlink -f "$OUT")
  scratch=$(mktemp -d)
  step_log=$scratch/step
  failures=0
  trap 'stop_background_jobs; rm -rf "$scratch"' EXIT
  : >"$out/log.txt"
  : >"$scratch/tables"

  torch_site=$(python3 -c 'import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])' 2>/dev/null) || true
  find_cuda_libraries
  local wheel
  for wheel in "$folder"/wheels/*.whl; do
    [[ -f $wheel && -n $torch_site ]] && python3 -m zipfile -e "$wheel" "$scratch/site"
  done
  export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH}
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$scratch/triton}

  cd "$folder/tests" # the tests find their fixtures from here
  run_steps
  {
    printf '\n%s\n\n' "$(cat "$scratch/tables")"
    printf '%-28s %-9s %7s  %s\n' step result seconds note
    cat "$scratch/rows"
    echo "commit $(cat "$folder/COMMIT"), $SECONDS s, $failures failed; full output in $out/log.txt"
  } | tee "$out/summary.txt"
  ((failures == 0))
}

# ---- Packing ----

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

pack_files() {
  cd "$root"
  cp "$script" "$folder/"
  cp --parents -r configs bench/*.py "$folder/"
  find tests -type f -regextype posix-extended ! -regex '.*(\.(cpp|cu|cuh|h|py)|/CMakeLists\.txt)' \
    -exec cp --parents -t "$folder" {} +
  # Only families whose operators exist: an unknown one fails.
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

pack() {
  local suffix=$1 targets=(amaxis-command amaxis-tests) size
  local case_folders=(../shared/cases/{fp8,recipes,attention,paged,gated_delta})
  [[ -z $suffix ]] || targets=(amaxis-emulated amaxis-tests-emulated)
  # shellcheck source=scripts/common.sh
  source "$here/common.sh"
  find_toolkit || die "packing needs a CUDA toolkit"
  need pack
  configure_for_tests -DAMAXIS_CUDA=ON
  build_targets "${targets[@]}"

  folder=$root/gpu-check
  rm -rf "$folder"
  mkdir -p "$folder"/{bin,lib,tests}
  pack_program "$build/bin/amaxis$suffix" amaxis
  pack_program "$build/bin/amaxis-tests$suffix" amaxis-tests
  pack_files
  [[ -z $suffix ]] || touch "$folder/EMULATED"

  size=$(du -sm --apparent-size "$folder" | cut -f 1)
  ((size < max_mebibytes)) || die "$folder holds $size MiB, and must stay under $max_mebibytes"
  # Written last: `run` takes it as the sign of a whole folder.
  { git describe --always --abbrev=12 --dirty 2>/dev/null || echo unknown; } >"$folder/COMMIT"
  say "packed $size MiB into $folder"
}

case "$*" in
  pack) pack "" ;;
  "pack --emulated") pack -emulated ;;
  run) run ;;
  *) echo "usage: $0 pack [--emulated] | run" >&2 && exit 2 ;;
esac
