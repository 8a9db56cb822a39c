find_package(CURL REQUIRED)

hadal_library(checkpoint PUBLIC hadal_base PRIVATE CURL::libcurl)
hadal_tests(checkpoint hadal_checkpoint)
