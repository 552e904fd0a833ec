# shellcheck shell=bash disable=SC2154 # run.sh sets $folder, $out, $scratch and the like
# Sourced by gpu-check.sh: the steps in their order, each as `step NAME SECONDS JUDGE COMMAND...`.

readonly attention_operators=attention,paged_attention,paged_mla

# run_steps [PART...]
run_steps() {
  local parts=" ${*:-rows tests peers package sanitizers} "
  local amaxis=$folder/bin/amaxis tests=("$folder/bin/amaxis-tests" --gtest_brief=1)
  local check=("$amaxis" check --device cuda) bench=("$amaxis" bench --device cuda --kernels)
  local train=("$amaxis" train --recipe "$folder/configs/delayed.json" --steps 40 --sample 0)
  local row_flags=(--amaxis "$amaxis" --device cuda --records "$out/rows.jsonl")
  if [[ -f $folder/EMULATED ]]; then
    head -c 4000 "$here/gpu_check/run.sh" >"$scratch/text"
    train+=(--data "$scratch/text" --blocks attention --width 32 --batch 2 --length 16 --lr 0.003)
    row_flags+=(--small --torch-device cpu)
  else
    train+=(--heads 2) # of 128, which all the Hopper kernels take
  fi

  step "devices" 30 judge_devices "$amaxis" devices
  cp "$step_log" "$scratch/devices"
  if wants rows || wants peers; then row_steps; fi
  if wants peers || wants package; then unpack_wheels; fi
  if wants peers; then start_compiling_peers; fi
  if wants package && can_build_package >/dev/null; then
    start_compiler package "$here/gpu_check/build_package.sh" "$folder" "$scratch/site"
  fi
  if wants tests; then
    training_steps
    mma_steps
    hopper_steps
    tuning_steps
  fi
  if timed_out "our rows"; then own_rows "our rows: the rest" 40; fi
  if wants peers; then peer_steps; fi
  if wants package; then package_steps; fi
  if wants sanitizers; then sanitizer_steps; fi
}

# own_rows NAME SECONDS: the rows that have no record yet.
own_rows() {
  timed_step "$1" "$2" judge_rows python3 "$folder/bench/own_rows.py" "${row_flags[@]}" \
    --kernels "$out/kernels.txt" --row-limit $((20 * slowdown)) --hopper-limit $((10 * slowdown))
}

row_steps() {
  if has_python >/dev/null; then
    own_rows "our rows" 60
    return
  fi
  timed_step "benchmarks" 40 judge_rows "${bench[@]}" --cuda-kernels mma
  only_if has_hopper timed_step "Hopper benchmarks" 20 judge_rows "${bench[@]}" \
    --cuda-kernels hopper attention_forward attention_backward gated_delta kda train_step
}

# On the kernels that `train` takes with no flag.
training_steps() {
  step "training on the CPU" 30 judge_training "${train[@]}" --device cpu --log "$scratch/cpu"
  step "training on the GPU" 20 judge_gpu_training "${train[@]}" --device cuda --log "$scratch/cuda"
  step "training as a graph" 20 judge_graph_training \
    "${train[@]}" --device cuda --graph --log "$scratch/graph"
}

mma_steps() {
  local mma=("${check[@]}" --cuda-kernels mma)
  step "wrapper tests" 20 judge_tests "${tests[@]}" '--gtest_filter=CudaWrappers*'
  step "GPU tests" 70 judge_tests "${tests[@]}" \
    '--gtest_filter=*/cuda:Cuda*-CudaWrappers*:CudaHopper*:Hopper/*'
  step "generated cases" 70 judge_cases "${mma[@]}"
  only_if has_cases step "case files" 20 judge_cases "${mma[@]}" "$folder/cases"
  only_if has_hopper step "training with mma.sync" 20 judge_mma_training \
    "${train[@]}" --device cuda --cuda-kernels mma --log "$scratch/mma"
}

# Attention, the delta rule and the experts run apart. Once one has hung, its later steps are skipped.
hopper_steps() {
  local hopper=("${check[@]}" --cuda-kernels hopper) cases=$folder/cases
  only_if has_hopper step "Hopper wrapper tests" 10 judge_tests "${tests[@]}" \
    '--gtest_filter=CudaHopper*'

  only_if has_hopper step "Hopper attention: generated" 40 judge_hopper_cases \
    "${hopper[@]}" --op "$attention_operators"
  only_if attention_runs has_cases step "Hopper attention: files" 10 judge_hopper_cases \
    "${hopper[@]}" "$cases/attention" "$cases/attention_options" "$cases/paged"
  only_if attention_runs step "Hopper attention: tests" 30 judge_tests "${tests[@]}" \
    '--gtest_filter=Hopper/*-*Delta*:*Grouped*'

  only_if has_hopper step "Hopper delta: generated" 20 judge_hopper_cases \
    "${hopper[@]}" --op gated_delta
  only_if delta_runs has_cases step "Hopper delta: files" 10 judge_hopper_cases \
    "${hopper[@]}" "$cases/gated_delta"
  only_if delta_runs step "Hopper delta: tests" 30 judge_tests "${tests[@]}" \
    '--gtest_filter=Hopper/*Delta*'

  only_if has_hopper step "Hopper experts: generated" 20 judge_hopper_cases \
    "${hopper[@]}" --op grouped_linear,moe
  only_if experts_run has_cases step "Hopper experts: files" 10 judge_hopper_cases \
    "${hopper[@]}" "$cases/moe"
  only_if experts_run step "Hopper experts: tests" 20 judge_tests "${tests[@]}" \
    '--gtest_filter=Hopper/*Grouped*'
}

# Two processes resume one tuned checkpoint, and must agree to the bit.
tuning_steps() {
  local tuned=("${train[@]}" --device cuda --cuda-kernels mma --tune-products)
  step "tuned products" 30 judge_cases "${check[@]}" --tune-products \
    --op scaled_mm,scaled_mm_mxfp8,linear
  step "tuned training: first step" 20 true \
    "${tuned[@]}" --stop-after 1 --checkpoint "$scratch/tuned.safetensors"
  step "tuned training" 20 judge_tuned_training \
    "${tuned[@]}" --resume "$scratch/tuned.safetensors" --log "$scratch/tuned"
  step "tuned training: again" 20 judge_repeated_training \
    "${tuned[@]}" --resume "$scratch/tuned.safetensors" --log "$scratch/again"
}

# Some peers take minutes to compile, so idle cores fill the compilers' caches during the tests.
start_compiling_peers() {
  local stage
  [[ -n $torch_site ]] || return 0
  # A GPU in such a mode serves one process at a time.
  [[ $(nvidia-smi --query-gpu=compute_mode --format=csv,noheader 2>&1) != Exclusive* ]] || return 0
  for stage in torchao compiled fla; do
    start_compiler "$stage" python3 "$folder/bench/precompile.py" "${row_flags[@]}" \
      --stage "$stage"
  done
}

peer_steps() {
  local peers=(python3 "$folder/bench/peers.py" "${row_flags[@]}" --rounds 1)
  only_if has_python timed_step "peers: quick" 90 judge_peers \
    "${peers[@]}" --stage quick --row-limit $((30 * slowdown))
  finish_compiler torchao 60
  only_if has_python timed_step "peers: torchao" 120 judge_peers \
    "${peers[@]}" --stage torchao --row-limit $((80 * slowdown))
  finish_compiler compiled 30
  only_if has_python timed_step "peers: compiled" 60 judge_peers \
    "${peers[@]}" --stage compiled --row-limit $((50 * slowdown))
  finish_compiler fla 60
  only_if has_python timed_step "peers: fla" 300 judge_peers \
    "${peers[@]}" --stage fla --row-limit $((180 * slowdown))
}

package_steps() {
  local tests=(env "PATH=$folder/bin:$PATH" python3 -m pytest --quiet "$folder/package/tests/python")
  local timing=(python3 "$folder/bench/converted_llama.py")
  if [[ -f $folder/EMULATED ]]; then
    tests+=(-k 'cpu and test_hooks')
    timing+=(--small)
  else
    tests+=(-k cuda)
    timing+=(--device cuda)
  fi
  finish_compiler package 120
  only_if can_build_package has_time step "package: tests" 150 judge_pytest "${tests[@]}"
  only_if can_build_package has_time timed_step "package: Llama" 240 judge_peers "${timing[@]}"
}

sanitizer_steps() {
  local tool sanitize
  for tool in memcheck racecheck; do
    sanitize=(compute-sanitizer --tool "$tool" --error-exitcode 9 "${check[@]}" --small)
    only_if has_sanitizer has_time step "$tool" 40 judge_sanitizer "${sanitize[@]}" --cuda-kernels mma
    only_if has_sanitizer has_time attention_runs step "Hopper attention: $tool" 20 judge_sanitizer \
      "${sanitize[@]}" --cuda-kernels hopper --op "$attention_operators"
    only_if has_sanitizer has_time delta_runs step "Hopper delta: $tool" 20 judge_sanitizer \
      "${sanitize[@]}" --cuda-kernels hopper --op gated_delta
    only_if has_sanitizer has_time experts_run step "Hopper experts: $tool" 20 judge_sanitizer \
      "${sanitize[@]}" --cuda-kernels hopper --op grouped_linear
  done
}

wants() { [[ $parts == *" $1 "* ]]; }
timed_out() { grep -qE "^$1 .*TIMEOUT " "$scratch/steps"; }

# ---- What a step needs. Each prints why it is missing ----

has_cases() { [[ -d $folder/cases ]] || ! echo "no cases were packed"; }
has_python() { command -v python3 >/dev/null || ! echo "python3 is not installed"; }
has_hopper() {
  head -n 1 "$scratch/devices" | grep -q 'capability 9\.0' || ! echo "needs compute capability 9.0"
}
has_time() { (($(within 40) == 40 * slowdown)) || ! echo "too little time is left; run this part alone"; }
can_build_package() {
  local module
  [[ -d $folder/package ]] || ! echo "the Python package was not packed" || return
  command -v c++ >/dev/null || ! echo "c++ is not installed" || return
  for module in torch transformers pytest; do
    [[ -n $torch_site ]] && python3 -c "import importlib.util as util; assert util.find_spec('$module')" 2>/dev/null ||
      ! echo "$module is not installed" || return
  done
}
never_hung() { ! timed_out "Hopper $1:" || ! echo "Hopper $1 timed out"; }
attention_runs() { has_hopper && never_hung attention; }
experts_run() { has_hopper && never_hung experts; }
delta_runs() { has_hopper && never_hung delta; }
has_sanitizer() {
  [[ ! -f $folder/EMULATED ]] || ! echo "the emulator is no GPU" || return
  command -v compute-sanitizer >/dev/null || ! echo "compute-sanitizer is not installed"
}
