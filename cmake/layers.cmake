# One static library and one test program for each folder of src/.

if(HADAL_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()

# hadal_sources(RESULT subfolders...)
# The sources of the current folder and those, without tests and main.cc.
function(hadal_sources result)
  set(patterns *.cc *.cu)
  foreach(folder ${ARGN})
    list(APPEND patterns ${folder}/*.cc ${folder}/*.cu)
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "(_test|/main)\\.cc$")
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# hadal_library(NAME [PUBLIC libraries...] [PRIVATE libraries...] [FOLDERS subfolders...]
#               [EXCEPT sources...])
# Builds hadal_NAME from the current folder and FOLDERS.
function(hadal_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE;FOLDERS;EXCEPT" ${ARGN})
  hadal_sources(sources ${ARG_FOLDERS})
  list(TRANSFORM ARG_EXCEPT PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  list(REMOVE_ITEM sources "" ${ARG_EXCEPT})
  add_library(hadal_${name} STATIC ${sources})
  target_include_directories(hadal_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_link_libraries(hadal_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# hadal_tests(NAME libraries...)
# Builds NAME_test from every *_test.cc under the current folder, with the helpers in testing/.
# It runs in the root of the repository.
function(hadal_tests name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *_test.cc)
  if(NOT HADAL_TESTS OR NOT sources)
    return()
  endif()
  file(GLOB helpers CONFIGURE_DEPENDS testing/*.cc)
  add_executable(${name}_test ${sources} ${helpers})
  # Test bodies take several times longer to optimise than to run.
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -O0)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
