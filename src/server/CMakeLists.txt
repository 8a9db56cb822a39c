find_package(Boost 1.74 REQUIRED CONFIG)

hadal_library(server PUBLIC hadal_engine hadal_text PRIVATE Boost::headers FOLDERS routes)
target_compile_definitions(hadal_server PUBLIC HADAL_VERSION="${PROJECT_VERSION}")
hadal_tests(server hadal_server)
