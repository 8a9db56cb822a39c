hadal_library(library PRIVATE hadal_cli)
target_include_directories(hadal_library PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(hadal_library INTERFACE cxx_std_17)
set_target_properties(hadal_library PROPERTIES EXPORT_NAME hadal)
# It only passes requests on, and JSON takes long to optimise.
target_compile_options(hadal_library PRIVATE -O0)
hadal_tests(library hadal_library hadal_base)

# For clang-tidy. tests/packages.py builds the example as a user does.
add_executable(batch_example EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/batch/batch.cc)
set_target_properties(batch_example PROPERTIES UNITY_BUILD OFF)
target_link_libraries(batch_example PRIVATE hadal_library)

if(SKBUILD)
  add_subdirectory(python)
endif()
