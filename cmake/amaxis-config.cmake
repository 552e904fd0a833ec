# find_package(amaxis) gives amaxis::amaxis, and with COMPONENTS torch also amaxis::torch.
include(${CMAKE_CURRENT_LIST_DIR}/amaxis-targets.cmake)

foreach(amaxis_component IN LISTS amaxis_FIND_COMPONENTS)
  set(amaxis_${amaxis_component}_FOUND FALSE)
  set(amaxis_NOT_FOUND_MESSAGE "this amaxis has no component ${amaxis_component}; \
the only one is torch, in a build with -DAMAXIS_TORCH=ON")
  if(amaxis_component STREQUAL "torch" AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/find_libtorch.cmake)
    include(${CMAKE_CURRENT_LIST_DIR}/find_libtorch.cmake)
    if(TARGET amaxis::libtorch)
      include(${CMAKE_CURRENT_LIST_DIR}/amaxis-torch-targets.cmake)
      set(amaxis_torch_FOUND TRUE)
    endif()
  endif()
  if(amaxis_FIND_REQUIRED_${amaxis_component} AND NOT amaxis_${amaxis_component}_FOUND)
    set(amaxis_FOUND FALSE)
    return()
  endif()
endforeach()
