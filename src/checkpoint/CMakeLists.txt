find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(PkgConfig REQUIRED)
pkg_check_modules(URING REQUIRED IMPORTED_TARGET GLOBAL liburing)

hadal_library(checkpoint PUBLIC hadal_base PRIVATE CURL::libcurl OpenSSL::Crypto PkgConfig::URING
  FOLDERS blocks gguf hub)
hadal_tests(checkpoint hadal_checkpoint OpenSSL::Crypto)
