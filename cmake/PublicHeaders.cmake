# The target `headers`, which ships inside the Python package as `wholestore::headers`.

include(CMakePackageConfigHelpers)

add_library(headers INTERFACE)
target_compile_features(headers INTERFACE cxx_std_17 $<INSTALL_INTERFACE:cuda_std_17>)
target_include_directories(headers INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include> $<INSTALL_INTERFACE:wholestore/include>)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/cpp/include DESTINATION wholestore)

# find_package looks here when given either the package's folder or site-packages.
set(config_folder wholestore/share/cmake/wholestore)
install(TARGETS headers EXPORT wholestoreConfig)
install(EXPORT wholestoreConfig NAMESPACE wholestore:: DESTINATION ${config_folder})
write_basic_package_version_file(wholestoreConfigVersion.cmake
  COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/wholestoreConfigVersion.cmake DESTINATION ${config_folder})
