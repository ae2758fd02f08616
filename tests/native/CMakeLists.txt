file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources} ${PS_KERNEL_OBJECTS})
target_link_libraries(native_tests PRIVATE baseline Threads::Threads)
target_include_directories(native_tests PRIVATE .)
target_precompile_headers(native_tests PRIVATE <harness.h>)
# Tests gain nothing from the optimiser but a longer build.
target_compile_options(native_tests PRIVATE -O1)

# The pool alone, under ThreadSanitizer. The linker drops what refers to the rest of the library.
file(GLOB platform CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/native/src/platform/*.cpp)
add_executable(stress_pool races/stress_pool.cpp ${platform})
target_include_directories(stress_pool PRIVATE $<TARGET_PROPERTY:baseline,INCLUDE_DIRECTORIES>)
target_compile_options(stress_pool PRIVATE -O1 -g1 -fsanitize=thread -ffunction-sections)
target_link_options(stress_pool PRIVATE -fsanitize=thread -Wl,--gc-sections)
target_link_libraries(stress_pool PRIVATE Threads::Threads)
