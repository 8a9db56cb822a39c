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

# These two change the variable `text`, and save it as a copy of a source.
function(xgrammar_replace old new)
  string(FIND "${text}" "${old}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "${xgrammar_dir} is not the version of XGrammar that Hadal pins")
  endif()
  string(REPLACE "${old}" "${new}" text "${text}")
  set(text "${text}" PARENT_SCOPE)
endfunction()

function(xgrammar_save name)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/xgrammar_${name}.inc)
  file(WRITE ${copy}.new "${text}")
  file(COPY_FILE ${copy}.new ${copy} ONLY_IF_DIFFERENT)
endfunction()

# The parser and the matcher reuse their buffers, so they may run for long without allocating.
file(READ ${xgrammar_dir}/cpp/earley_parser.cc text)
foreach(place "::Scan(const ParserState& state, const uint8_t ch) {"
    "::Complete(const ParserState& state, bool debug_print, bool marker_present) {")
  xgrammar_replace("${place}" "${place} ::hadal::Checkpoint();")
endforeach()
xgrammar_save(earley_parser)

file(READ ${xgrammar_dir}/cpp/grammar_matcher.cc text)
foreach(place "for (const auto& state : latest_states) {" " : latest_states_with_masks) {")
  xgrammar_replace("${place}" "${place} ::hadal::Checkpoint();")
endforeach()
xgrammar_save(grammar_matcher)

# All compilations share the cache of rules, so it is never left half changed. The cache of whole
# grammars would remember an interruption, and Hadal has its own.
file(READ ${xgrammar_dir}/cpp/grammar_compiler.cc text)
xgrammar_replace("  rule_level_cache_->AddCache(" "  ::hadal::Uninterrupted(), rule_level_cache_->AddCache(")
xgrammar_replace("cache_enabled_(cache_enabled && " "cache_enabled_(false && ")
xgrammar_save(grammar_compiler)
