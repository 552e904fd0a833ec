#!/usr/bin/env bash
# A compiler launcher that also saves what the compiler prints, as OBJECT.messages.
# Usage: keep_messages.sh COMPILER ARGUMENT...
set -euo pipefail
previous=
for argument; do
  [[ $previous != -o ]] || object=$argument
  previous=$argument
done
"$@" 2>&1 | tee "$object.messages" >&2
