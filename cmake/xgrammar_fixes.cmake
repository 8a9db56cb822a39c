# Corrections to XGrammar's JSON strings, made in a copy of one source file.

file(READ ${xgrammar_dir}/cpp/json_schema_converter.cc converter)

function(xgrammar_fix old new)
  string(FIND "${converter}" "${old}" position)
  if(position EQUAL -1)
    message(FATAL_ERROR "${xgrammar_dir} is not the version of XGrammar that Hadal pins")
  endif()
  string(REPLACE "${old}" "${new}" converter "${converter}")
  set(converter "${converter}" PARENT_SCOPE)
endfunction()

# A string with a length limit could hold raw control characters, which is not JSON.
xgrammar_fix([[{'\r', '\r'}, {'\n', '\n'}}, true);]] [[{0, 0x1f}}, true);]])

# A string with only a least length could hold no escape.
xgrammar_fix([[int32_t body = Repeat(rule_name + "_characters",]] [[
  if (spec.max_length == -1) {
    int32_t start = Repeat(rule_name + "_characters", character, spec.min_length, spec.min_length);
    return Sequence({ByteString("\""), start, RuleRef(kBasicStringSub)});
  }
  int32_t body = Repeat(rule_name + "_characters",]])

# A pattern that its automata cannot express was matched against the string's JSON spelling.
xgrammar_fix([[return AddSubGrammar(Grammar::FromEBNF(RegexToEBNF(regex)));]] [[
  Grammar raw = Grammar::FromEBNF(RegexToEBNF(regex));
  if (!json_string) return AddSubGrammar(raw);
  XGRAMMAR_LOG(WARNING) << "a pattern is too large, or needs characters that JSON escapes";
  return builder_.AddRegex(".*", json_string);]])

set(fixed_converter ${CMAKE_CURRENT_BINARY_DIR}/xgrammar_json_schema_converter.cc)
file(WRITE ${fixed_converter}.new "${converter}")
file(COPY_FILE ${fixed_converter}.new ${fixed_converter} ONLY_IF_DIFFERENT)
set_source_files_properties(${fixed_converter} PROPERTIES
  COMPILE_OPTIONS -O0 INCLUDE_DIRECTORIES ${xgrammar_dir}/cpp)
