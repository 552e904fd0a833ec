# Defines amaxis::libtorch from the torch folder on CMAKE_PREFIX_PATH, or from a project's own
# find_package(Torch). torch's package is not loaded here: in a CUDA build of torch, it demands a
# matching toolkit and sets the project's CUDA flags.
if(TARGET amaxis::libtorch)
  return()
endif()
find_library(AMAXIS_TORCH_CPU_LIBRARY torch_cpu HINTS ${TORCH_INSTALL_PREFIX}/lib
  PATH_SUFFIXES ../../lib)  # from torch.utils.cmake_prefix_path
if(NOT AMAXIS_TORCH_CPU_LIBRARY)
  set(amaxis_NOT_FOUND_MESSAGE "libtorch was not found; add its folder to CMAKE_PREFIX_PATH")
  return()
endif()

block()
  cmake_path(NORMAL_PATH AMAXIS_TORCH_CPU_LIBRARY)
  cmake_path(GET AMAXIS_TORCH_CPU_LIBRARY PARENT_PATH libraries)
  cmake_path(GET libraries PARENT_PATH root)
  add_library(amaxis::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(amaxis::libtorch INTERFACE
    ${root}/include ${root}/include/torch/csrc/api/include)

  # PyPI's torch brings its own cuBLASLt and NCCL, and may not start with the toolkit's. Loaded
  # first, they serve amaxis too.
  if(NOT SKBUILD)
    file(GLOB own_cuda ${root}/../nvidia/*/lib/libcublasLt.so.* ${root}/../nvidia/*/lib/libnccl.so.*)
  endif()
  set(loaded ${own_cuda} ${libraries}/libtorch.so ${libraries}/libtorch_cpu.so ${libraries}/libc10.so)
  foreach(library IN LISTS loaded)
    cmake_path(NORMAL_PATH library)
    cmake_path(GET library PARENT_PATH folder)
    # No symbol is taken from libtorch.so, but loading it registers the CUDA back end.
    target_link_options(amaxis::libtorch INTERFACE
      LINKER:--push-state,--no-as-needed,${library},--pop-state)
    if(NOT SKBUILD)  # a wheel takes the torch that Python has loaded, wherever that is
      target_link_options(amaxis::libtorch INTERFACE LINKER:-rpath,${folder})
    endif()
  endforeach()
endblock()
