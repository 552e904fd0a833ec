include(${PROJECT_SOURCE_DIR}/cmake/find_libtorch.cmake)
if(NOT TARGET amaxis::libtorch)
  message(FATAL_ERROR "amaxis: ${amaxis_NOT_FOUND_MESSAGE}")
endif()

file(GLOB_RECURSE adapter_sources CONFIGURE_DEPENDS amaxis/*.cpp)
add_library(amaxis_torch STATIC ${adapter_sources})
amaxis_configure_target(amaxis_torch)
# torch's headers take far longer to compile than these files, so they are read once.
set_target_properties(amaxis_torch PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 EXPORT_NAME torch)
target_compile_options(amaxis_torch PRIVATE -O1)
target_include_directories(amaxis_torch PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}>)
target_link_libraries(amaxis_torch PUBLIC
  $<BUILD_INTERFACE:amaxis> $<INSTALL_INTERFACE:amaxis_shared> amaxis::libtorch)
add_library(amaxis::torch ALIAS amaxis_torch)

if(AMAXIS_PYTHON)
  add_subdirectory(python)
endif()
