find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

hadal_library(base PUBLIC fmt::fmt Threads::Threads PRIVATE spdlog::spdlog)
hadal_tests(base hadal_base)
