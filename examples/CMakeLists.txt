# Builds the example against an installed primserve: cmake -S examples -B DIR -DCMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.20)
project(examples LANGUAGES C)

find_package(primserve REQUIRED)
add_executable(network network.c)
target_link_libraries(network PRIVATE primserve::primserve m)
