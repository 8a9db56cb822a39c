find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

hadal_library(model PUBLIC hadal_backend PRIVATE PkgConfig::PCRE2 PkgConfig::UTF8PROC
  FOLDERS architectures config drafters engram gguf layers weights)
hadal_tests(model hadal_model)
if(TARGET model_test)
  target_sources(model_test PRIVATE ../engine/testing/random_checkpoint.cc)
endif()
