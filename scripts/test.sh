#!/usr/bin/env bash
# Installs what is missing, builds everything, and runs the tests.
# Usage: scripts/test.sh [CMake options, such as -DAMAXIS_CUDA=OFF]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

configure_for_tests "$@"
build_targets all
# Tests run side by side, so an idle OpenMP thread must not spin on a core.
OMP_WAIT_POLICY=passive ctest --test-dir "$build" --output-on-failure --no-tests=error \
  --parallel "${CTEST_PARALLEL_LEVEL:-$(nproc)}"
