#!/usr/bin/env bash
# Builds the Python package on the GPU host, whose Python and torch it must match. Only the adapter
# and the binding are compiled; the kernels are in the packed libamaxis.so.
# Usage: build_package.sh PACKED_FOLDER SITE_FOLDER
set -euo pipefail
sources=$1/package
package=$2/amaxis
objects=$(mktemp -d)
trap 'rm -rf "$objects"' EXIT

torch=$(python3 -c 'import importlib.util as util; print(*util.find_spec("torch").submodule_search_locations)')
flags=(-std=c++20 -O1 -fPIC -fvisibility=hidden "-I$sources/src" "-I$sources/adapters"
  -isystem "$torch/include" -isystem "$torch/include/torch/csrc/api/include"
  -isystem "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')")

# compile_folder NAME FOLDER: as one file, since torch's headers take most of the time.
compile_folder() {
  find "$2" -name '*.cpp' -printf '#include "%p"\n' |
    c++ "${flags[@]}" -w -x c++ -c - -o "$objects/$1.o"
}
compile_folder adapter "$sources/adapters/amaxis" &
compile_folder binding "$sources/adapters/python/binding"
wait $!

mkdir -p "$package"
cp -r "$sources"/adapters/python/amaxis/* "$1/configs" "$package/"
c++ -shared "$objects"/*.o -o "$package/_C.so" "$1"/lib/libamaxis.so.* "-Wl,-rpath,$1/lib" \
  "-L$torch/lib" -ltorch_python -ltorch_cpu -lc10
python3 -c 'import torch; print(f"VERSION = \"packed\"\nTORCH_VERSION = \"{torch.__version__}\"")' \
  >"$package/_build.py"
