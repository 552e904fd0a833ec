# Tests on four real MPI ranks. With the emulator, they also drive its stand-in for NCCL.
file(GLOB rank_test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(amaxis-rank-tests ${rank_test_sources} ../support/values.cpp)
amaxis_configure_target(amaxis-rank-tests)
target_include_directories(amaxis-rank-tests PRIVATE .. ${PROJECT_SOURCE_DIR}/tools)
target_compile_options(amaxis-rank-tests PRIVATE -O0)
amaxis_join_by_folder(amaxis-rank-tests)
target_link_libraries(amaxis-rank-tests PRIVATE GTest::gtest MPI::MPI_CXX fmt::fmt
  $<IF:$<TARGET_EXISTS:amaxis_emulated>,amaxis_emulated,amaxis>)
if(AMAXIS_WITH_NCCL)
  target_sources(amaxis-rank-tests PRIVATE ${PROJECT_SOURCE_DIR}/tools/train/job/nccl_ranks.cpp)
  target_link_libraries(amaxis-rank-tests PRIVATE amaxis_nccl_headers)
endif()

add_test(NAME ranks
  COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:amaxis-rank-tests>)
# The timeout only turns a hang into a failure.
set_tests_properties(ranks PROPERTIES ENVIRONMENT "${local_mpi_environment}" TIMEOUT 900)
