find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

hadal_library(model PUBLIC hadal_backend PRIVATE PkgConfig::PCRE2
  FOLDERS architectures config drafters layers weights)
hadal_tests(model hadal_model)
# Like the test bodies, this helper takes longer to optimise than to run.
set_source_files_properties(testing/tiny_config.cc PROPERTIES COMPILE_OPTIONS -O0)
