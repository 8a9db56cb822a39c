cmake_minimum_required(VERSION 3.22)
project(batch LANGUAGES CXX)

find_package(hadal 0.1 REQUIRED)

add_executable(batch batch.cc)
target_link_libraries(batch PRIVATE hadal::hadal)
