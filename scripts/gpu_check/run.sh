# shellcheck shell=bash disable=SC2154 # gpu-check.sh sets $here
# Sourced by gpu-check.sh: runs steps under time limits. All that it prints is saved at once, so a
# check that is killed keeps what it had.

readonly max_seconds=570 # for all steps together, whatever their own limits add up to
readonly skipped=77      # a judge's exit status
readonly step_format='%-28s %-9s %7s  %s\n'
declare -A compilers=() # the process group that compiles each stage's peers
step_process=

show() { tee -a "$out/summary.txt"; }

# keep_log TITLE FILE
keep_log() { { printf '\n==== %s\n' "$1" && head -c 400000 "$2"; } >>"$out/log.txt"; }

# record NAME RESULT SECONDS NOTE
record() {
  [[ $2 == pass || $2 == skipped ]] || failures=$((failures + 1))
  # shellcheck disable=SC2059
  printf "$step_format" "$@" | tee -a "$scratch/steps" | show
}

# only_if NEED... step NAME ...: a need is a command that prints why it is not met.
only_if() {
  local reason=
  while [[ $1 != *step ]]; do
    [[ -n $reason ]] || reason=$("$1") || true
    shift
  done
  if [[ -n $reason ]]; then record "$2" skipped 0 "$reason"; else "$@"; fi
}

# within SECONDS: that many, or as many as the deadline leaves.
within() {
  local limit=$(($1 * slowdown)) left=$((max_seconds * slowdown - SECONDS))
  echo $((limit < left ? limit : left))
}

# run_limited SECONDS COMMAND...: in the background, so that a signal reaches the trap at once.
run_limited() {
  local status=0
  : >"$step_log"
  if [[ -n ${prints_rows:-} ]]; then
    # shellcheck disable=SC2094 # both only append
    timeout --kill-after=2 "$@" 2>>"$step_log" </dev/null | tee -a "$step_log" "$out/summary.txt" &
  else
    timeout --kill-after=2 "$@" >>"$step_log" 2>&1 </dev/null &
  fi
  step_process=$(jobs -p %+)
  wait $! || status=$?
  step_process=
  return "$status"
}

# step NAME SECONDS JUDGE COMMAND...
step() {
  local name=$1 limit judge=$3 start=$SECONDS status=0 verdict=0 result=FAIL note
  limit=$(within "$2")
  shift 3
  if ((limit <= 0)); then
    record "$name" TIMEOUT 0 "no time was left"
    return
  fi
  run_limited "$limit" "$@" || status=$?
  keep_log "$name: $*" "$step_log"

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
  [[ $result == pass || $result == skipped ]] || excerpt | show
}

# The end of a failed step's output, less the cases that passed and the rows that were shown.
excerpt() {
  { grep -v '^pass ' "$step_log" | grep -vxFf "$out/summary.txt" || true; } |
    tail -n 12 | cut -c 1-160 | sed 's/^/    /'
}

# A step that has the machine to itself, and whose rows are printed and saved as they come.
timed_step() {
  local prints_rows=yes
  signal_compilers STOP
  step "$@"
  signal_compilers CONT
}

# start_compiler STAGE COMMAND...: `timeout` gives it a process group, and an end in any case.
start_compiler() {
  timeout --kill-after=2 $((max_seconds * slowdown)) nice -n 19 "${@:2}" \
    >"$scratch/compiling-$1" 2>&1 </dev/null &
  compilers[$1]=$!
}

# finish_compiler STAGE SECONDS: what it has not compiled by then, the timed peer compiles itself.
finish_compiler() {
  local group=${compilers[$1]:-} start=$SECONDS limit
  [[ -n $group ]] || return 0
  limit=$(within "$2")
  while kill -0 "$group" 2>/dev/null && ((SECONDS - start < limit)); do
    sleep 0.1
  done
  kill -KILL -- "-$group" 2>/dev/null || true
  wait "$group" 2>/dev/null || true
  unset "compilers[$1]"
  keep_log "compiling $1, awaited for $((SECONDS - start)) s" "$scratch/compiling-$1"
}

signal_compilers() {
  local group
  for group in "${compilers[@]}"; do
    kill "-$1" -- "-$group" 2>/dev/null || true
  done
}

clean_up() {
  [[ -z $step_process ]] || kill "$step_process" 2>/dev/null || true
  signal_compilers KILL
  wait 2>/dev/null
  rm -rf "$scratch"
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

unpack_wheels() {
  local wheel
  for wheel in "$folder"/wheels/*.whl; do
    [[ ! -f $wheel || -z $torch_site ]] || python3 -m zipfile -e "$wheel" "$scratch/site"
  done
  export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH}
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$scratch/triton}
  export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$scratch/inductor}
}

# run [PART...]
run() {
  local part
  for part; do
    [[ $part =~ ^(rows|tests|peers|package|sanitizers)$ ]] || usage
  done
  folder=$here
  [[ -f $folder/COMMIT ]] || folder=$(dirname "$here")/gpu-check
  [[ -f $folder/COMMIT ]] || { echo "nothing is packed in $folder: run 'pack' first" >&2 && exit 1; }
  [[ -d $folder/bin ]] || tar -xzf "$folder/programs.tar.gz" -C "$folder"
  slowdown=1
  [[ ! -f $folder/EMULATED ]] || slowdown=20

  mkdir -p "${OUT:=$folder/results}"
  out=$(readlink -f "$OUT")
  rm -f "$out"/{log.txt,summary.txt,rows.jsonl,kernels.txt}
  step_log=$out/running.txt
  scratch=$(mktemp -d)
  failures=0
  trap clean_up EXIT
  echo "commit $(cat "$folder/COMMIT")" | show

  torch_site=$(python3 -c 'import importlib.util, pathlib
print(pathlib.Path(importlib.util.find_spec("torch").origin).parents[1])' 2>/dev/null) || true
  find_cuda_libraries
  cd "$folder/tests" || return # the tests find their fixtures from here
  run_steps "$@"

  rm -f "$step_log"
  {
    # shellcheck disable=SC2059
    printf "\n$step_format" step result seconds note
    cat "$scratch/steps"
    echo "commit $(cat "$folder/COMMIT"), $SECONDS s, $failures failed; full output in $out/log.txt"
  } | show
  ((failures == 0))
}
