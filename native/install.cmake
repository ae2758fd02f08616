# What a C user gets from `cmake --install`. The installed tree may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/primserve)
install(TARGETS primserve EXPORT primserve INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${CMAKE_CURRENT_LIST_DIR}/include/primserve.h TYPE INCLUDE)
install(EXPORT primserve NAMESPACE primserve:: FILE primserveConfig.cmake DESTINATION ${package})
# A later release runs every program that an earlier one did.
write_basic_package_version_file(primserveConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/primserveConfigVersion.cmake DESTINATION ${package})

file(RELATIVE_PATH to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(${CMAKE_CURRENT_LIST_DIR}/primserve.pc.in primserve.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/primserve.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
