find_package(CLI11 2.1 REQUIRED)

hadal_library(cli PUBLIC hadal_server PRIVATE hadal_checkpoint hadal_model hadal_suite CLI11::CLI11)
# Flags are parsed once, so optimising CLI11 would only slow the build.
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O0)
hadal_tests(cli hadal_cli)

add_executable(hadal main.cc)
target_link_libraries(hadal PRIVATE hadal_cli)
