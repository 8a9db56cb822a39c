find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

hadal_library(base
  PUBLIC fmt::fmt $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> Threads::Threads
  PRIVATE spdlog::spdlog)
hadal_tests(base hadal_base)
