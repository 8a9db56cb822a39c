find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

hadal_library(text PUBLIC hadal_base PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC
  FOLDERS bpe prompt reply)
hadal_tests(text hadal_text)
# Like the test bodies, their helpers take longer to optimise than to run.
set_source_files_properties(testing/vocabularies.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(tokenizer_bench EXCLUDE_FROM_ALL bench/tokenizer_bench.cc)
target_link_libraries(tokenizer_bench PRIVATE hadal_text)
