find_package(OpenSSL REQUIRED COMPONENTS Crypto)

hadal_library(cache PUBLIC hadal_backend PRIVATE OpenSSL::Crypto FOLDERS disk)
hadal_tests(cache hadal_cache)
