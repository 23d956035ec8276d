find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB modules CONFIGURE_DEPENDS *.pyx)
file(GLOB declarations CONFIGURE_DEPENDS *.pxd)
foreach(source ${modules})
  get_filename_component(module ${source} NAME_WE)
  add_custom_command(
    OUTPUT ${module}.cpp
    DEPENDS ${source} ${declarations}
    COMMAND Python::Interpreter -m cython --cplus -3 -I ${PROJECT_SOURCE_DIR}/python
            ${source} -o ${CMAKE_CURRENT_BINARY_DIR}/${module}.cpp
    VERBATIM)
  python_add_library(${module} MODULE WITH_SOABI ${module}.cpp)
  target_include_directories(${module} PRIVATE .)
  target_compile_options(${module} PRIVATE -O2 -w)
  target_link_libraries(${module} PRIVATE wholestore)
  install(TARGETS ${module} LIBRARY DESTINATION ${WHOLESTORE_INSTALL_DIR})
endforeach()
