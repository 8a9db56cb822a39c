# Whether the CUDA back end is built, and for which chips.

set(HADAL_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO (when nvcc is found)")

# Sets RESULT to the compute capabilities of this machine's cards that are new enough, or else to 90.
function(hadal_present_cuda_chips result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE report RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" chips "${report}")
  if(NOT status EQUAL 0 OR NOT chips)
    set(chips 90)
  endif()
  string(REPLACE "." "" chips "${chips}")
  set(${result} ${chips} PARENT_SCOPE)
endfunction()

# Hopper's own kernels need 90a. No PTX is kept: from Hopper on, kernels are launched to overlap, and
# PTX for an older chip would lack the instructions that order them.
function(hadal_exact_cuda_chips result)
  if(ARGN STREQUAL native)
    hadal_present_cuda_chips(ARGN)
  elseif(ARGN MATCHES "^all(-major)?$")
    set(ARGN 80 89 90 100 120)
  endif()
  foreach(chip ${ARGN})
    if(NOT chip MATCHES "^(sm_)?([89][0-9]|[1-9][0-9][0-9])[af]?(-real)?$")
      message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES takes native, all or numbers from 80, not ${chip}")
    endif()
    list(APPEND chips ${CMAKE_MATCH_2}-real)
  endforeach()
  list(TRANSFORM chips REPLACE "^90-" "90a-")
  list(REMOVE_DUPLICATES chips)
  set(${result} ${chips} PARENT_SCOPE)
endfunction()

set(HADAL_WITH_CUDA OFF)
if(HADAL_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS /usr/local/cuda/bin)
  if(CMAKE_CUDA_COMPILER)
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
      set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "native, all, or a list such as 80;90")
    endif()
    hadal_exact_cuda_chips(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})
    message(STATUS "CUDA kernels for ${CMAKE_CUDA_ARCHITECTURES}")
    enable_language(CUDA)
    # CMake before 3.25.2 does not know this flag.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
    set(CMAKE_CUDA_STANDARD 20)
    set(CMAKE_CUDA_FLAGS_RELEASE -O2)
    set(HADAL_WITH_CUDA ON)
  elseif(NOT HADAL_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "HADAL_CUDA is ${HADAL_CUDA}, but nvcc was not found")
  endif()
endif()
# fmt 9 turns constexpr off under nvcc, and then cannot check its format strings.
add_compile_definitions("$<$<COMPILE_LANGUAGE:CUDA>:FMT_USE_CONSTEXPR=1>")
