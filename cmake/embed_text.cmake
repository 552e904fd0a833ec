# Script mode: writes the files in INPUTS, one after another, to OUTPUT as builtin_text().
set(escaped "")
foreach(input IN LISTS INPUTS)
  file(READ ${input} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${hex}")
  string(APPEND escaped "    \"${bytes}\"\n")
endforeach()
file(WRITE ${OUTPUT} "#include <string_view>
namespace amaxis::tools {
std::string_view builtin_text() {
  static constexpr char kText[] =
${escaped};
  return {kText, sizeof kText - 1};
}
}
")
