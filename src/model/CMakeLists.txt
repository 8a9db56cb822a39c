find_package(PkgConfig REQUIRED)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)

hadal_library(model PUBLIC hadal_backend PRIVATE PkgConfig::PCRE2
  FOLDERS architectures config drafters layers weights)
hadal_tests(model hadal_model)
