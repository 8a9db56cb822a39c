# One static library and one test program for each folder of src/.

if(HADAL_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()

# From version 3.31 CMake would also join CUDA sources.
function(hadal_keep_kernels_apart)
  list(FILTER ARGN INCLUDE REGEX "\\.cu$")
  set_source_files_properties(${ARGN} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# hadal_sources(RESULT subfolders...)
# The sources of the current folder and those, without tests and main.cc.
function(hadal_sources result)
  set(patterns *.cc *.cu)
  foreach(folder ${ARGN})
    list(APPEND patterns ${folder}/*.cc ${folder}/*.cu)
  endforeach()
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  list(FILTER sources EXCLUDE REGEX "(_test|/main)\\.c[cu]$")
  hadal_keep_kernels_apart(${sources})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# hadal_library(NAME [PUBLIC libraries...] [PRIVATE libraries...] [FOLDERS subfolders...]
#               [EXCEPT sources...] [UNOPTIMISED sources...])
# Builds hadal_NAME from the current folder and FOLDERS. UNOPTIMISED sources take longer to optimise
# than to run. They get a target of their own, since a source with its own options joins no unit.
function(hadal_library name)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE;FOLDERS;EXCEPT;UNOPTIMISED" ${ARGN})
  hadal_sources(sources ${ARG_FOLDERS})
  foreach(source ${ARG_EXCEPT} ${ARG_UNOPTIMISED})
    list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/${source})
  endforeach()
  add_library(hadal_${name} STATIC ${sources})
  target_include_directories(hadal_${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src>)
  target_link_libraries(hadal_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  if(ARG_UNOPTIMISED)
    add_library(${name}_unoptimised OBJECT ${ARG_UNOPTIMISED})
    target_compile_options(${name}_unoptimised PRIVATE -O0)
    target_link_libraries(${name}_unoptimised PRIVATE ${ARG_PUBLIC} ${ARG_PRIVATE})
    target_sources(hadal_${name} PRIVATE $<TARGET_OBJECTS:${name}_unoptimised>)
  endif()
endfunction()

# hadal_add_clang_sources(TARGET COMPILER FLAGS flags... SOURCES sources...)
# The .cu sources are compiled by that Clang, and the rest as usual.
function(hadal_add_clang_sources target compiler)
  cmake_parse_arguments(ARG "" "" "FLAGS;SOURCES" ${ARGN})
  # Kernels read bytes as several types, which nvcc allows.
  set(flags ${ARG_FLAGS} -std=c++20 -fPIC -fno-strict-aliasing -Wno-c++11-narrowing -Wno-pass-failed
    -I${PROJECT_SOURCE_DIR}/src)
  if(HADAL_WERROR)
    list(APPEND flags -Werror)
  endif()
  foreach(source ${ARG_SOURCES})
    if(source MATCHES "\\.cu$")
      cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
      string(REPLACE / _ object ${name}.o)
      set(object ${CMAKE_CURRENT_BINARY_DIR}/${object})
      add_custom_command(OUTPUT ${object}
        COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${compiler} ${flags}
          -MD -MF ${object}.d -c ${source} -o ${object}
        DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building ${name} for ${target}" VERBATIM)
      set(source ${object})
    endif()
    target_sources(${target} PRIVATE ${source})
  endforeach()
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
  # Tests take several times longer to optimise than to run.
  target_compile_options(${name}_test PRIVATE -O0)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gtest_main GTest::gmock)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
