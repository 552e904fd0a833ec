#!/usr/bin/env bash
# Reads the machine code of the library's kernels, as built in build/. See docs/development.md.
# Usage: scripts/check-kernels.sh [--list]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

# Not every toolkit has the disassembler, and its listings change between versions.
version=13.2.86
tools=$build/disassembler-$version
need_wheels "$tools" "nvidia-cuda-cuobjdump==$version" "nvidia-cuda-nvdisasm==$version"
PATH=$tools/nvidia/cu13/bin:$PATH exec python3 -B "$root/scripts/kernel_rules.py" "$build" "$@"
