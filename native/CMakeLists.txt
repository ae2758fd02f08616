# The kernels are compiled once for each instruction set, with these flags.
set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 -mavx512f -mavx512bw -mfma)
  set(extensions avx2_vnni avx512_vnni)
  set(flags_avx2_vnni ${flags_avx2} -mavxvnni)
  set(flags_avx512_vnni ${flags_avx512} -mavx512vnni)
  if(PS_SIMDE)
    # Only these files change, so the compiler's cache has the rest from the host's build.
    set(flags_avx512 ${flags_avx2} -O1 -Wno-psabi -isystem ${PS_SIMDE} -DPS_EMULATE_AVX512)
    set(flags_avx2_vnni ${flags_avx512})
    set(flags_avx512_vnni ${flags_avx512})
    set_property(SOURCE src/platform/cpu.cpp PROPERTY COMPILE_DEFINITIONS PS_EMULATE_AVX512)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND isas neon)
  set(extensions neon_dot)
  set(flags_neon_dot -march=armv8.2-a+dotprod)
endif()

file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/*.cpp)
file(GLOB int8_sources CONFIGURE_DEPENDS src/kernels/*_int8.cpp)
foreach(name IN LISTS isas extensions)
  # An extension compiles only the kernels that it speeds up, and shares the others.
  string(REGEX REPLACE "_.*" "" isa ${name})
  if(name STREQUAL isa)
    add_library(kernels_${name} OBJECT ${kernel_sources})
  else()
    add_library(kernels_${name} OBJECT src/kernels/table.cpp ${int8_sources})
    target_compile_definitions(kernels_${name} PRIVATE PS_DOT)
  endif()
  target_include_directories(kernels_${name} PRIVATE include src)
  target_compile_options(kernels_${name} PRIVATE ${flags_${name}} -fno-exceptions
                         "SHELL:-include kernels/code_range.h")
  target_compile_definitions(kernels_${name} PRIVATE PS_ISA=${isa} PS_LEVEL=${name}
                                                     PS_ISA_HEADER="simd/${isa}.h")
  if(NOT name IN_LIST PS_UNSANITIZED)
    target_compile_options(kernels_${name} PRIVATE ${sanitize_flags})
  endif()
  list(APPEND kernel_objects $<TARGET_OBJECTS:kernels_${name}>)
endforeach()

set(PS_KERNEL_OBJECTS ${kernel_objects} PARENT_SCOPE)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
list(REMOVE_ITEM sources ${kernel_sources})
add_library(baseline OBJECT ${sources})
target_include_directories(baseline PUBLIC include src)
target_compile_options(baseline PUBLIC ${sanitize_flags})
# Parsing the standard library is most of the work of compiling these files. Angle brackets keep the
# checkout's path out of the generated header, where it would defeat the compiler's cache.
target_precompile_headers(baseline PRIVATE <core/primitive.h> <chrono> <optional>)

# A program's recipes may call any function that returns a status, so the header is their list.
file(READ include/primserve.h header)
string(REGEX MATCHALL "\nps_status_t[ \n]+ps_[a-z0-9_]+" functions "${header}")
list(TRANSFORM functions REPLACE "\nps_status_t[ \n]+" "")
list(JOIN functions "," functions)
set_property(SOURCE src/api/functions.cpp PROPERTY COMPILE_DEFINITIONS PS_FUNCTIONS=${functions})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/primserve.h)

add_library(primserve SHARED $<TARGET_OBJECTS:baseline> ${kernel_objects})
target_include_directories(primserve PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(primserve PRIVATE Threads::Threads)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The pool's workers never end, so the library must never be unloaded.
  target_link_options(primserve PRIVATE -Wl,-z,nodelete
                      -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
endif()

set(commit "$ENV{PRIMSERVE_COMMIT}")
if(NOT commit AND EXISTS ${PROJECT_SOURCE_DIR}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(NOT commit)
  set(commit unknown)
endif()
set_property(
  SOURCE src/api/version.cpp
  PROPERTY COMPILE_DEFINITIONS PS_MAJOR=${PROJECT_VERSION_MAJOR} PS_MINOR=${PROJECT_VERSION_MINOR}
           PS_PATCH=${PROJECT_VERSION_PATCH} PS_COMMIT="${commit}")
