#!/usr/bin/env bash
# A compiler launcher for a second build with the same settings. It takes the finished build's object.
# Usage: copy_object.sh FINISHED_BUILD COMPILER ARGUMENT...
set -euo pipefail
finished=$1
shift
[[ $* =~ \ -o\ ([^ ]+\.o)($|\ ) && -f $finished/${BASH_REMATCH[1]} ]] || exec "$@"
cp "$finished/${BASH_REMATCH[1]}" "${BASH_REMATCH[1]}"
