# Compilers and their flags.

option(HADAL_WERROR "Treat compiler warnings as errors" OFF)
option(HADAL_TESTS "Build the tests" ON)
option(HADAL_EMULATE_GPU "For tests: run the portable kernels on the CPU, in place of a GPU" OFF)
option(CMAKE_UNITY_BUILD "Compile each target's host code as one unit: quick at first, slow after edits" ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The libraries are also linked into Python's extension module.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
  # Units name their sources by full paths. Without them in __FILE__, clones share ccache's objects.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
  # GCC takes a unit's sources for headers, where an anonymous type would be a mistake. clang-tidy's
  # google-build-namespaces watches the real headers.
  set(in_unit $<AND:$<COMPILE_LANG_AND_ID:CXX,GNU>,$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>>)
  add_compile_options($<${in_unit}:-Wno-subobject-linkage>)
endif()

# A switch over formats lists them all, so that a new one cannot be read as another.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror=switch>")
# Argument structs are filled with designated initializers that leave optional fields out.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${HADAL_WERROR}>>:-Werror>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${HADAL_WERROR}>>:--Werror=all-warnings>")
# GCC 12 reports overlapping copies in plain std::string concatenation (GCC bug 105329).
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict>")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

if(HADAL_EMULATE_GPU)
  set(HADAL_CUDA OFF CACHE STRING "" FORCE)
  set(HADAL_HIP OFF CACHE STRING "" FORCE)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/cuda.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/hip.cmake)
