cmake_minimum_required(VERSION 3.20)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(primserve VERSION ${version} LANGUAGES CXX)

option(PS_TESTS "Build the native tests" OFF)
option(PS_SANITIZE "Build with ASan and UBSan" OFF)
set(PS_SIMDE "" CACHE PATH "SIMDe's include folder: emulates AVX-512, for tests only")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Only explicit fma() calls fuse, so that results do not depend on the optimiser.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if(PS_SANITIZE)
  # A C caller may pass any integer for an enum, and gets a status for it.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize=enum -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_subdirectory(native)
if(PS_TESTS)
  add_subdirectory(tests/native)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(declarations ${CMAKE_BINARY_DIR}/_declarations.py)
  add_custom_command(
    OUTPUT ${declarations}
    COMMAND Python::Interpreter native/declare.py native/include/primserve.h ${declarations}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    DEPENDS native/declare.py native/include/primserve.h)
  add_custom_target(declarations ALL DEPENDS ${declarations})
  install(TARGETS primserve LIBRARY DESTINATION primserve/native)
  install(FILES ${declarations} native/include/primserve.h DESTINATION primserve/native)
else()
  include(native/install.cmake)
endif()
