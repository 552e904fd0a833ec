# shellcheck shell=bash disable=SC2154 # run.sh sets $step_log, $scratch and $skipped
# Sourced by gpu-check.sh. A judge reads a step's output in $step_log, and prints a note for the
# table. A step passes if both its command and its judge succeed. A judge may also return $skipped.

judge_devices() { sed -n 's/^cuda  *[0-9]*  *//p' "$step_log" | head -n 1 | grep . || ! echo "no GPU"; }

judge_tests() {
  # GoogleTest succeeds when all of its tests were skipped, or none was chosen.
  grep -E '^\[  (PASSED|SKIPPED|FAILED) +\] [0-9]+ test' "$step_log" | tr -d '[].' | xargs
  grep -qE '^\[  PASSED  \] [1-9]' "$step_log" && ! grep -q 'no GPU' "$step_log"
}

# pytest too succeeds when its tests were skipped.
judge_pytest() { tail -n 1 "$step_log" | grep -E '[0-9]+ passed' && ! grep -q 'no GPU' "$step_log"; }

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
    return "$skipped"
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
judge_tuned_training() { is_near_the_cpu tuned; }
judge_mma_training() { is_near_the_cpu mma; }

losses() { grep -oE '"(validation_)?loss": *[^,}]*' "$scratch/$1"; }

# equals_run LOG EARLIER_LOG
equals_run() {
  local earlier
  earlier=$(losses "$2") && [[ $(losses "$1") == "$earlier" ]] ||
    ! echo "the losses differ from the earlier run's" || return
  echo "all $(wc -l <<<"$earlier") losses equal the earlier run's"
}

judge_graph_training() { equals_run graph cuda; }
judge_repeated_training() { equals_run again tuned; }

judge_rows() {
  awk '/ (TFLOP|GFLOP|GB)\/s/ { rows++ } / lost: / { lost++ } END {
    printf "%d measured, %d lost\n", rows, lost }' "$step_log"
}

# A missed target is a result, not a failure.
judge_peers() {
  awk '/ met$/ { met++ } / missed$/ { missed++ } /  did not run: / { absent++ } END {
    printf "%d targets met, %d missed; %d peers did not run\n", met, missed, absent }' "$step_log"
}
