cmake_minimum_required(VERSION 3.20)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(primserve VERSION ${version} LANGUAGES CXX)

option(PS_TESTS "Build the native tests" OFF)
option(PS_SANITIZE "Build with ASan and UBSan" OFF)
set(PS_UNSANITIZED "" CACHE STRING "Instruction sets that PS_SANITIZE spares, since they will not run")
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
# Only on request, since a newer compiler's warning should not stop a user's install.
if("$ENV{PRIMSERVE_WERROR}")
  add_compile_options(-Werror)
endif()
if(PS_SANITIZE)
  # A C caller may pass any integer for an enum, and gets a status for it.
  set(sanitize_flags -O1 -g1 -fsanitize=address,undefined -fno-sanitize=enum
                     -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# These settings let other checkouts and other build folders share the cache, even through a
# precompiled header. Only the depend mode is safe with one: ccache's preprocessor run would read the
# stale precompiled header in place of the sources that it is being made from.
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1
                                  CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros
                                  ${CCACHE})
endif()

find_package(Threads REQUIRED)
add_subdirectory(native)
if(PS_TESTS)
  add_subdirectory(tests/native EXCLUDE_FROM_ALL)
endif()
include(native/install.cmake)

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(declarations ${CMAKE_BINARY_DIR}/_declarations.py)
  add_custom_command(
    OUTPUT ${declarations}
    COMMAND Python::Interpreter native/declare.py native/include/primserve.h ${declarations}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    DEPENDS native/declare.py native/include/primserve.h native/src/api/program.h
            native/src/api/sampler.h)
  add_custom_target(declarations ALL DEPENDS ${declarations})
  set(in_wheel DESTINATION primserve/native COMPONENT wheel EXCLUDE_FROM_ALL)
  install(TARGETS primserve LIBRARY ${in_wheel})
  install(FILES ${declarations} native/include/primserve.h ${in_wheel})
endif()
