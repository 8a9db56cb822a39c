find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)
include(${PROJECT_SOURCE_DIR}/cmake/xgrammar.cmake)

hadal_library(text PUBLIC hadal_checkpoint PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC xgrammar
  FOLDERS bpe grammar prompt reply schema)
hadal_tests(text hadal_text)
