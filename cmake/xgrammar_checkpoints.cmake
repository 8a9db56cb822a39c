# Makes XGrammar interruptible; src/text/grammar/interruption.h is the other half.

# Each of its sources is compiled after this header, whose first line redirects operator new. Its log
# objects work in their destructors, so no interruption may come while one lives.
set(xgrammar_prelude ${CMAKE_CURRENT_BINARY_DIR}/xgrammar_prelude.h)
file(CONFIGURE OUTPUT ${xgrammar_prelude} CONTENT [[
__asm__(".set _Znwm, HadalCheckedNew");

#include "support/logging.h"
#include "text/grammar/interruption.h"
#define LogFatal(file, ...) LogFatal((::hadal::Uninterrupted(), file), __VA_ARGS__)
#define LogMessage(file, ...) LogMessage((::hadal::Uninterrupted(), file), __VA_ARGS__)
]])

# xgrammar_checkpoints(NAME places...)
# Copies a source, with a checkpoint after each of these pieces of its text. The parser reuses its
# buffers, so it may run for long without allocating.
function(xgrammar_checkpoints name)
  file(READ ${xgrammar_dir}/cpp/${name}.cc text)
  foreach(place ${ARGN})
    string(FIND "${text}" "${place}" position)
    if(position EQUAL -1)
      message(FATAL_ERROR "${xgrammar_dir} is not the version of XGrammar that Hadal pins")
    endif()
    string(REPLACE "${place}" "${place} ::hadal::Checkpoint();" text "${text}")
  endforeach()
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/xgrammar_${name}.inc)
  file(WRITE ${copy}.new "${text}")
  file(COPY_FILE ${copy}.new ${copy} ONLY_IF_DIFFERENT)
endfunction()

xgrammar_checkpoints(earley_parser
  "void EarleyParser::Scan(const ParserState& state, const uint8_t ch) {"
  "void EarleyParser::Complete(const ParserState& state, bool debug_print, bool marker_present) {")
xgrammar_checkpoints(grammar_matcher
  "for (const auto& state : latest_states) {" " : latest_states_with_masks) {")
