find_package(CLI11 2.1 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBEDIT REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(YAML_CPP REQUIRED IMPORTED_TARGET yaml-cpp)

hadal_library(cli PUBLIC hadal_server hadal_bench
  PRIVATE hadal_checkpoint hadal_model hadal_suite $<BUILD_INTERFACE:CLI11::CLI11>
    PkgConfig::LIBEDIT PkgConfig::YAML_CPP
  FOLDERS batch chat UNOPTIMISED flag_group.cc flags.cc)
hadal_tests(cli hadal_cli)

add_executable(hadal main.cc)
target_link_libraries(hadal PRIVATE hadal_cli)

# With both vendors' compilers, the same host code also makes a program for AMD.
if(HADAL_WITH_CUDA AND HADAL_WITH_HIP)
  add_executable(hadal-hip EXCLUDE_FROM_ALL main.cc)
  set_target_properties(hadal-hip PROPERTIES HADAL_PREFERS_HIP ON)
  target_link_libraries(hadal-hip PRIVATE hadal_cli)
  set_target_properties(hadal_hip PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
