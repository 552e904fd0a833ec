# Turns the AMAXIS_MPI and AMAXIS_NCCL settings into the booleans AMAXIS_WITH_MPI and
# AMAXIS_WITH_NCCL.
function(amaxis_settle name found)
  if(AMAXIS_${name} AND NOT AMAXIS_${name} STREQUAL "AUTO" AND NOT found)
    message(FATAL_ERROR "amaxis: AMAXIS_${name} is ${AMAXIS_${name}}, but ${name} was not found")
  endif()
  set(AMAXIS_WITH_${name} ${found} PARENT_SCOPE)
  message(STATUS "amaxis: ${name} ${found}")
endfunction()

set(found OFF)
if(AMAXIS_MPI)
  if(PROJECT_IS_TOP_LEVEL)
    set(MPI_CXX_SKIP_MPICXX ON)  # only the C interface is used
  endif()
  find_package(MPI QUIET COMPONENTS CXX)
  if(MPI_CXX_FOUND)
    set(found ON)
  endif()
endif()
amaxis_settle(MPI ${found})

set(found OFF)
if(AMAXIS_NCCL AND AMAXIS_WITH_CUDA)
  find_path(AMAXIS_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(AMAXIS_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
  if(AMAXIS_NCCL_INCLUDE_DIR AND AMAXIS_NCCL_LIBRARY)
    set(found ON)
  endif()
endif()
amaxis_settle(NCCL ${found})

if(AMAXIS_WITH_NCCL)
  # The headers alone, for code that the emulated programs link with a stand-in.
  add_library(amaxis_nccl_headers INTERFACE IMPORTED)
  target_include_directories(amaxis_nccl_headers SYSTEM INTERFACE
    ${AMAXIS_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(amaxis_cuda PRIVATE ${AMAXIS_NCCL_LIBRARY})
endif()
