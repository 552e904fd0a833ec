#!/usr/bin/env bash
# Checks format and lint, of the whole project or of the given files. Changes no source.
# Usage: scripts/lint.sh [FILE...]
set -euo pipefail
# shellcheck source=scripts/common.sh
source "$(dirname "$(readlink -f "$0")")/common.sh"

if (($# > 0)); then
  listing=$(realpath -e --relative-to="$root" "$@")
else
  listing=$(cd "$root" && find .ci/run ./*/ \( -path './build*' -o -path './gpu-check/*' \) -prune \
    -o -type f -print | sed 's|^\./||' | sort)
fi
cd "$root"
failed=()

# lint NAME PATTERN COMMAND...: runs the command on the files that match, and goes on if it fails.
lint() {
  local name=$1 pattern=$2 files
  shift 2
  mapfile -t files < <(grep -E "$pattern" <<<"$listing")
  ((${#files[@]} > 0)) || return 0
  say "$name: ${#files[@]} files"
  "$@" "${files[@]}" || failed+=("$name")
}

need lint
need_venv
"$venv/bin/pip" install --quiet --disable-pip-version-check -r scripts/requirements-lint.txt
# clang-tidy reads each file's flags from the build.
has_test_configuration || configure_for_tests -DCMAKE_EXPORT_COMPILE_COMMANDS=ON

lint clang-format '\.(h|cpp|cu|cuh)$' clang-format-19 --dry-run --Werror
lint shellcheck '\.sh$|^\.ci/run$' shellcheck --external-sources
lint "ruff format" '\.pyi?$' "$venv/bin/ruff" format --diff --quiet
lint ruff '\.pyi?$' "$venv/bin/ruff" check --quiet
lint mypy '^(adapters|bench|cmake|examples|scripts|src|tools)/.*\.pyi?$' "$venv/bin/mypy" --no-error-summary
export GLIBC_TUNABLES=glibc.malloc.hugetlb=1 # huge pages save clang-tidy a tenth of its time
lint clang-tidy '\.(cpp|cu)$' "$venv/bin/python" scripts/tidy.py "$build"

((${#failed[@]} == 0)) || die "findings from: ${failed[*]}"
say "no findings"
