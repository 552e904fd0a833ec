# shellcheck shell=bash
# Sourced by .ci/run: jobs that use the cores and the network while its stages leave them idle.

declare -A job_ids=()
job_logs=$(mktemp -d)

# start_job NAME COMMAND...: runs it in the background at a low priority, and keeps its output.
start_job() {
  local name=$1
  shift
  set -m # a process group of its own, so that stop_jobs reaches its children
  {
    renice -n 10 -p "$BASHPID" >/dev/null || true
    "$@"
  } >"$job_logs/$name" 2>&1 </dev/null &
  set +m
  job_ids[$name]=$!
}

# finish_job NAME: waits for it, prints its output, and returns its status.
finish_job() {
  local status=0
  wait "${job_ids[$1]}" || status=$?
  unset "job_ids[$1]"
  cat "$job_logs/$1"
  return "$status"
}

stop_jobs() {
  local id
  for id in "${job_ids[@]}"; do
    kill -- "-$id" 2>/dev/null || true
  done
  rm -rf "$job_logs"
}

trap stop_jobs EXIT
