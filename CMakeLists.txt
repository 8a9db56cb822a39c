cmake_minimum_required(VERSION 3.22)

# Under pip, as under make, missing packages are installed, but pip cannot ask for a password.
if(SKBUILD)
  execute_process(COMMAND ${CMAKE_SOURCE_DIR}/scripts/install-packages.sh build --no-sudo
    COMMAND_ERROR_IS_FATAL ANY)
endif()

project(hadal VERSION 0.1.0 LANGUAGES CXX)

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/layers.cmake)

foreach(layer base checkpoint backend cache model engine text image server bench cli library fuzz)
  add_subdirectory(src/${layer})
endforeach()

if(NOT HADAL_EMULATE_GPU)
  include(cmake/install.cmake)
endif()
