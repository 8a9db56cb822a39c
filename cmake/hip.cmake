# Whether the HIP back end is built, and for which chips. Clang is called directly, because CMake's
# HIP language needs ROCm's own folders and so fails with a distribution's packages.

set(HADAL_HIP AUTO CACHE STRING "Build the HIP back end: ON, OFF or AUTO (when ROCm is found)")
set(CMAKE_HIP_ARCHITECTURES "gfx90a;gfx942" CACHE STRING "gfx90a, gfx942 or both")
set(HADAL_HIP_DEVICE_LIBS "" CACHE PATH "The folder of ocml.bc, if it is not part of ROCm's Clang")

set(HADAL_WITH_HIP OFF)
if(HADAL_HIP)
  set(rocm $ENV{ROCM_PATH} /opt/rocm)
  find_program(HADAL_HIP_COMPILER clang++ PATHS ${rocm} PATH_SUFFIXES llvm/bin NO_DEFAULT_PATH)
  if(NOT HADAL_HIP STREQUAL AUTO)
    find_program(HADAL_HIP_COMPILER clang++-19 REQUIRED)
  endif()
  if(HADAL_HIP_COMPILER)
    find_path(HADAL_HIP_INCLUDE hip/hip_runtime.h HINTS ${rocm} PATH_SUFFIXES include)
    find_library(HADAL_HIP_RUNTIME amdhip64 HINTS ${rocm} PATH_SUFFIXES lib)
  endif()
  if(HADAL_HIP_COMPILER AND HADAL_HIP_INCLUDE AND HADAL_HIP_RUNTIME)
    if(NOT CMAKE_HIP_ARCHITECTURES MATCHES "^gfx(90a|942)(;gfx(90a|942))?$")
      message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES takes gfx90a and gfx942, not ${CMAKE_HIP_ARCHITECTURES}")
    endif()
    message(STATUS "HIP kernels for ${CMAKE_HIP_ARCHITECTURES}")
    set(HADAL_WITH_HIP ON)
  elseif(NOT HADAL_HIP STREQUAL AUTO)
    message(FATAL_ERROR "HADAL_HIP is ${HADAL_HIP}, but HIP's headers or libamdhip64 were not found")
  endif()
endif()

# hadal_hip_library(TARGET sources...)
function(hadal_hip_library target)
  cmake_path(GET HADAL_HIP_INCLUDE PARENT_PATH prefix)
  list(TRANSFORM CMAKE_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE chips)
  # Kernels read bytes as several types, which nvcc allows.
  set(flags -x hip -std=c++20 -O2 -fPIC -fno-strict-aliasing --rocm-path=${prefix} ${chips}
    -Wno-unused-result -Wno-c++11-narrowing -Wno-pass-failed -DHADAL_HIP -I${PROJECT_SOURCE_DIR}/src)
  if(HADAL_HIP_DEVICE_LIBS)
    list(APPEND flags --rocm-device-lib-path=${HADAL_HIP_DEVICE_LIBS})
  endif()
  if(HADAL_WERROR)
    list(APPEND flags -Werror)
  endif()

  add_library(${target} STATIC)
  foreach(source ${ARGN})
    if(source MATCHES "\\.cu$")
      cmake_path(RELATIVE_PATH source OUTPUT_VARIABLE name)
      string(REPLACE / _ object ${name}.o)
      set(object ${CMAKE_CURRENT_BINARY_DIR}/${object})
      add_custom_command(OUTPUT ${object}
        COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${HADAL_HIP_COMPILER} ${flags}
          -MD -MF ${object}.d -c ${source} -o ${object}
        DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building HIP object ${name}" VERBATIM)
      set(source ${object})
    endif()
    target_sources(${target} PRIVATE ${source})
  endforeach()

  list(JOIN CMAKE_HIP_ARCHITECTURES " " chips)
  target_compile_definitions(${target} PRIVATE
    HADAL_HIP __HIP_PLATFORM_AMD__ HADAL_HIP_ARCHITECTURES="${chips}")
  # HIP marks every status as nodiscard, even that of freeing memory in a destructor.
  target_compile_options(${target} PRIVATE -Wno-unused-result -Wno-unused-value)
  target_include_directories(${target} SYSTEM PRIVATE ${HADAL_HIP_INCLUDE})
  target_link_libraries(${target} PRIVATE ${HADAL_HIP_RUNTIME})
endfunction()
