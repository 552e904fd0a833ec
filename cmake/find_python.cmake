# Finds the Python that the package is for, and the torch that it imports. For a wheel, that torch
# also decides whether there is a CUDA back end, and for which GPUs.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/describe_torch.py
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_status)
if(NOT torch_status EQUAL 0)
  message(FATAL_ERROR "amaxis: the Python package needs torch 2.11 or later in ${Python_EXECUTABLE}")
endif()
string(JSON TORCH_INSTALL_PREFIX GET "${torch_facts}" folder)
string(JSON AMAXIS_TORCH_VERSION GET "${torch_facts}" version)
unset(AMAXIS_TORCH_CPU_LIBRARY CACHE)  # of an earlier torch

if(SKBUILD)
  string(JSON torch_has_cuda GET "${torch_facts}" has_cuda)
  if(AMAXIS_CUDA STREQUAL "AUTO" AND NOT torch_has_cuda)
    set(AMAXIS_CUDA OFF)
  endif()
  string(JSON architectures GET "${torch_facts}" architectures)
  set(AMAXIS_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU targets")

  foreach(header CLI/CLI.hpp eigen3/Eigen/Core fmt/core.h hwy/highway.h nlohmann/json.hpp xxhash.h)
    unset(header_folder)
    find_path(header_folder ${header} NO_CACHE)
    if(NOT header_folder)
      message(FATAL_ERROR "amaxis: ${header} was not found. On Debian and Ubuntu, run:\n"
        "  apt-get install g++ libcli11-dev libeigen3-dev libfmt-dev libhwy-dev libxxhash-dev "
        "nlohmann-json3-dev")
    endif()
  endforeach()
endif()
