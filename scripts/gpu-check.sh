#!/usr/bin/env bash
# Tests and times prebuilt programs on a GPU host that has no network. See docs/gpu_check.md.
set -euo pipefail
script=$(readlink -f "$0")
here=$(dirname "$script")

usage() {
  cat >&2 <<USAGE
usage: $0 pack [--architectures LIST] [--emulated]            on the build host: fills gpu-check/
       $0 run [rows] [tests] [peers] [package] [sanitizers]   on the GPU host; all parts by default
USAGE
  exit 2
}

case ${1:-} in
  pack)
    [[ -f $here/common.sh ]] || { echo "pack runs in a checkout, not in a packed folder" >&2 && exit 1; }
    # shellcheck source=scripts/gpu_check/pack.sh
    source "$here/gpu_check/pack.sh"
    pack "${@:2}"
    ;;
  run)
    # shellcheck source=scripts/gpu_check/run.sh
    source "$here/gpu_check/run.sh"
    # shellcheck source=scripts/gpu_check/judges.sh
    source "$here/gpu_check/judges.sh"
    # shellcheck source=scripts/gpu_check/steps.sh
    source "$here/gpu_check/steps.sh"
    run "${@:2}"
    ;;
  *) usage ;;
esac
