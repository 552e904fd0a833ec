# The package is put together in python/ of the build folder, where PYTHONPATH can find it.
set(package ${PROJECT_BINARY_DIR}/python/amaxis)

# pybind11 is the copy in torch's headers, which torch's own casts of tensors were built with.
file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
Python_add_library(amaxis_python MODULE WITH_SOABI ${binding_sources})
amaxis_configure_target(amaxis_python)
amaxis_hide_symbols(amaxis_python)
set_target_properties(amaxis_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package}
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(amaxis_python PRIVATE -O1)
target_link_libraries(amaxis_python PRIVATE amaxis::torch)
target_link_options(amaxis_python PRIVATE LINKER:--exclude-libs,ALL
  LINKER:--push-state,--no-as-needed,${TORCH_INSTALL_PREFIX}/lib/libtorch_python.so,--pop-state)

file(CONFIGURE OUTPUT ${package}/_build.py @ONLY CONTENT [[
VERSION = "@PROJECT_VERSION@"
TORCH_VERSION = "@AMAXIS_TORCH_VERSION@"
]])

if(NOT SKBUILD)
  file(GLOB package_files CONFIGURE_DEPENDS amaxis/*.py amaxis/*.pyi amaxis/py.typed)
  foreach(file IN LISTS package_files ITEMS ${PROJECT_SOURCE_DIR}/configs)
    cmake_path(GET file FILENAME name)
    file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
  endforeach()
  return()
endif()

install(TARGETS amaxis_python LIBRARY DESTINATION amaxis)
install(FILES ${package}/_build.py DESTINATION amaxis)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs DESTINATION amaxis)
install(TARGETS amaxis-command RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})

# cuBLASLt is the one that came with torch, or else the toolkit's.
if(AMAXIS_WITH_CUDA)
  set(wheels_cuda nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib nvidia/cublas/lib)
  set(site "$ORIGIN/../lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}/site-packages")
  list(TRANSFORM wheels_cuda PREPEND "$ORIGIN/../" OUTPUT_VARIABLE from_package)
  list(TRANSFORM wheels_cuda PREPEND "${site}/" OUTPUT_VARIABLE from_command)
  set_target_properties(amaxis_python PROPERTIES
    INSTALL_RPATH "${from_package};${CUDAToolkit_LIBRARY_DIR}")
  set_target_properties(amaxis-command PROPERTIES
    INSTALL_RPATH "${from_command};${CUDAToolkit_LIBRARY_DIR}")
endif()
