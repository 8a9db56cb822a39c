cmake_minimum_required(VERSION 3.22)
project(hadal VERSION 0.1.0 LANGUAGES CXX)

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/layers.cmake)

foreach(layer base checkpoint backend cache model engine text server bench cli library fuzz)
  add_subdirectory(src/${layer})
endforeach()

include(cmake/install.cmake)
