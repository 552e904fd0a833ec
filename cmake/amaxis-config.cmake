# find_package(amaxis) gives amaxis::amaxis, and with COMPONENTS torch also amaxis::torch.
include(${CMAKE_CURRENT_LIST_DIR}/amaxis-targets.cmake)

foreach(amaxis_component IN LISTS amaxis_FIND_COMPONENTS)
  if(amaxis_component STREQUAL "torch" AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/amaxis-torch-targets.cmake)
    include(${CMAKE_CURRENT_LIST_DIR}/find_libtorch.cmake)
    include(${CMAKE_CURRENT_LIST_DIR}/amaxis-torch-targets.cmake)
    set(amaxis_torch_FOUND TRUE)
  elseif(amaxis_FIND_REQUIRED_${amaxis_component})
    set(amaxis_FOUND FALSE)
    set(amaxis_NOT_FOUND_MESSAGE "this amaxis has no component ${amaxis_component}; \
the only one is torch, in a build with -DAMAXIS_TORCH=ON")
  endif()
endforeach()
