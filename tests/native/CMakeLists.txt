file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(native_tests ${sources} ${PS_KERNEL_OBJECTS})
target_link_libraries(native_tests PRIVATE baseline Threads::Threads)
target_precompile_headers(native_tests PRIVATE harness.h)
# Tests gain nothing from the optimiser but a longer build.
target_compile_options(native_tests PRIVATE -O1)
