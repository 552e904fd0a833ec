#!/usr/bin/env bash
# `amaxis check` must fail whatever it cannot confirm, and `amaxis bench --json` print only JSON.
# Usage: check_and_bench_test.sh AMAXIS
set -euo pipefail
amaxis=$(readlink -f "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# A case file that casts the FP32 values 448 and -0 to E4M3. Variables change one part of it.
write_case() {
  local header='{"__metadata__": {"op": "'${op:-quantize_current}'",
    "params": "{\"format\": \"e4m3\", \"margin\": '${margin:-0}', \"power_of_two_scale\": false}",
    "max_error": "{\"codes\": 0, \"'${limited:-${result:-scale}}'\": '${limit:-0}'}"},
    "in.x": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
    "out.'${result:-scale}'": {"dtype": "F32", "shape": [1], "data_offsets": [8, 12]},
    "out.codes": {"dtype": "U8", "shape": [1, 2], "data_offsets": [12, 14]}}'
  printf '\x00\x02\0\0\0\0\0\0%-512s%b%b%b' "$header" "${x:-\0\0\xe0\x43\0\0\0\x80}" \
    "${scale:-\0\0\x80\x3f}" "${codes:-\x7e\x80}" >"$1"
}

# expect STATUS PATTERN ARGUMENT...
expect() {
  local wanted=$1 pattern=$2 status=0 output
  shift 2
  output=$("$amaxis" "$@" --device cpu 2>&1) || status=$?
  [[ $status == "$wanted" && $output =~ $pattern ]] && return
  printf 'amaxis %s: expected status %s and /%s/, got %s and:\n%s\n' \
    "$*" "$wanted" "$pattern" "$status" "$output"
  exit 1
}

passes() {
  write_case case
  expect 0 '\[.*quantize.*1 passed, 0 failed$' check case
}

fails_with() {
  write_case case
  expect 1 "$1.*0 passed, 1 failed$" check case
}

two='\0\0\0\x40' nan='\0\0\xc0\x7f' one='\0\0\x80\x3f'
passes
codes='\x7e\0' fails_with 'codes: 1 of 2 are wrong; element 1 is 128, expected 0'
x=$nan$one codes='\xff\x38' passes
x=$nan$one codes='\x7e\x38' fails_with 'element 0 is 127, expected 126'
scale=$two limit=1 passes
scale=$two limit=0.99 fails_with 'scale: error 1 is over the limit 0.99'
scale=$nan limit=1 fails_with 'scale: error'
limit=-1 fails_with 'max_error.scale: expected 0 or more'
limited=codes fails_with 'no limit for out.scale'
result=amax fails_with 'amax: was not computed'
op=unheard_of fails_with "op: expected one of .*, got 'unheard_of'"
margin=1.5 fails_with 'params.margin: expected a whole number'

mkdir -p empty nested/deeper
write_case nested/deeper/good.safetensors
expect 0 '1 passed, 0 failed$' check nested
expect 1 'empty: the folder holds no.*1 passed, 1 failed$' check empty nested
expect 1 'absent: no such file.*0 passed, 1 failed$' check absent
head -c 100 nested/deeper/good.safetensors >nested/cut.safetensors
expect 1 'FAIL  nested/cut.safetensors.*1 passed, 1 failed$' check nested

expect 0 '^[^[]*pass  swiglu .*pass  dequantize [^[]*\[[^[]* 0 failed$' check --op swiglu,dequantize
expect 1 "op: expected one of .*, got 'unheard_of'" check --op swiglu,unheard_of

expect 1 "expected one of .*, got 'unheard_of'" bench copy unheard_of
"$amaxis" bench --device cpu --small --json copy linear >lines
[[ $(grep -cE '^\{"name": "[a-z]+", "median_ms": [0-9.e-]+, "min_ms": .*\}$' lines) == 2 ]]
[[ $(wc -l <lines) == 2 ]]
