find_package(CLI11 2.1 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(amaxis-finetune ${sources})
amaxis_configure_target(amaxis-finetune)
# The example only drives the library, so a quick build matters more than its own speed.
target_compile_options(amaxis-finetune PRIVATE -O1)
set_source_files_properties(options.cpp PROPERTIES COMPILE_OPTIONS -O0)
amaxis_join_by_folder(amaxis-finetune)
target_link_libraries(amaxis-finetune PRIVATE
  amaxis_tool_support amaxis_trainer amaxis CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
