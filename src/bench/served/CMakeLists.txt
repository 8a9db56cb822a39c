# The benchmarks that measure a server from outside, as its clients see it.
find_package(CURL REQUIRED)

hadal_sources(sources)
target_sources(hadal_bench PRIVATE ${sources})
target_link_libraries(hadal_bench PRIVATE CURL::libcurl)
hadal_tests(served_bench hadal_bench)
