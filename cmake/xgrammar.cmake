# XGrammar, built from its source distribution: its wheels have no headers.

set(HADAL_XGRAMMAR_DIR "" CACHE PATH "XGrammar's unpacked sources; if empty, they are downloaded")

set(xgrammar_dir ${HADAL_XGRAMMAR_DIR})
if(NOT xgrammar_dir)
  set(fetch ${PROJECT_SOURCE_DIR}/scripts/fetch-xgrammar.sh)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${fetch})
  execute_process(COMMAND ${fetch} OUTPUT_VARIABLE xgrammar_dir OUTPUT_STRIP_TRAILING_WHITESPACE
    COMMAND_ERROR_IS_FATAL ANY)
endif()

# xgrammar_unit(NAME OPTIMISATION patterns...)
# The sources share heavy headers, so they compile several times faster in a few large units.
# A pattern that ends in .inc names a changed copy in the build folder.
function(xgrammar_unit name optimisation)
  set(copies ${ARGN})
  list(FILTER copies INCLUDE REGEX "\\.inc$")
  list(FILTER ARGN EXCLUDE REGEX "\\.inc$")
  list(TRANSFORM ARGN PREPEND ${xgrammar_dir}/cpp/)
  list(TRANSFORM ARGN APPEND .cc)
  file(GLOB sources ${ARGN})
  list(PREPEND sources ${copies})
  list(TRANSFORM sources REPLACE "(.+)" "#include \"\\1\"\n")
  list(JOIN sources "" text)
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/xgrammar_${name}.cc)
  file(CONFIGURE OUTPUT ${unit} CONTENT "${text}")
  set_source_files_properties(${unit} PROPERTIES COMPILE_OPTIONS ${optimisation})
  target_sources(xgrammar PRIVATE ${unit})
endfunction()

include(${CMAKE_CURRENT_LIST_DIR}/xgrammar_checkpoints.cmake)
add_library(xgrammar STATIC)
# Matching runs for every token and the rest once for each grammar, so it is optimised less.
xgrammar_unit(matching -O2 xgrammar_earley_parser.inc xgrammar_grammar_matcher.inc
  xgrammar_grammar_compiler.inc)
xgrammar_unit(automata -O1 fsm fsm_builder grammar_builder grammar_functor grammar_parser
  suffix_automata tokenizer_info)
xgrammar_unit(rest -O0 compiled_grammar config converter_ext/* grammar grammar_printer
  lark_converter regex_converter structural_tag support/* testing)
xgrammar_unit(schemas -O0 json_schema_converter)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD OFF
  HADAL_SOURCES ${xgrammar_dir})
target_compile_options(xgrammar PRIVATE -w "SHELL:-include ${xgrammar_prelude}")
target_include_directories(xgrammar PRIVATE ${xgrammar_dir}/cpp ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(xgrammar PRIVATE
  XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_ENABLE_INTERNAL_CHECK=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_include_directories(xgrammar SYSTEM
  PUBLIC "$<BUILD_INTERFACE:${xgrammar_dir}/include;${xgrammar_dir}/3rdparty/dlpack/include>"
  PRIVATE ${xgrammar_dir}/3rdparty/picojson)
