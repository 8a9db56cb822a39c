find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

hadal_library(checkpoint PUBLIC hadal_base PRIVATE CURL::libcurl OpenSSL::Crypto
  FOLDERS blocks gguf hub)
hadal_tests(checkpoint hadal_checkpoint OpenSSL::Crypto)
