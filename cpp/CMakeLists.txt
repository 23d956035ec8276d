find_package(Threads REQUIRED)

include(${PROJECT_SOURCE_DIR}/cmake/PublicHeaders.cmake)

add_library(wholestore_options INTERFACE)
target_link_libraries(wholestore_options INTERFACE headers)
target_include_directories(wholestore_options INTERFACE src)
# Without fused multiply-adds, every backend rounds the shared row logic in the same way.
target_compile_options(wholestore_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math>
  $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
if(WHOLESTORE_STRICT)
  target_compile_options(wholestore_options INTERFACE
    $<$<COMPILE_LANGUAGE:CXX>:-Werror>
    $<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>)
endif()
if(WHOLESTORE_SANITIZE)
  target_compile_options(wholestore_options INTERFACE
    -fsanitize=${WHOLESTORE_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(wholestore_options INTERFACE -fsanitize=${WHOLESTORE_SANITIZE})
endif()

if(WHOLESTORE_BUILT_CORE)
  add_library(wholestore SHARED IMPORTED GLOBAL)
  set_target_properties(wholestore PROPERTIES IMPORTED_LOCATION ${WHOLESTORE_BUILT_CORE})
  target_link_libraries(wholestore INTERFACE wholestore_options)
else()
  file(GLOB core_sources CONFIGURE_DEPENDS src/common/*.cpp src/cpu/*.cpp)
  add_library(wholestore SHARED ${core_sources})
  # A shortlist's rounding is only bounded, and no result depends on it.
  set_source_files_properties(src/cpu/shortlists.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
  target_link_libraries(wholestore PUBLIC wholestore_options PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS wholestore LIBRARY DESTINATION ${WHOLESTORE_INSTALL_DIR})
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS src/cuda/*.cu)
if(WHOLESTORE_CUDA OR WHOLESTORE_EMULATOR OR WHOLESTORE_TESTS)
  include(${PROJECT_SOURCE_DIR}/cmake/RaftHeaders.cmake)
endif()

if(WHOLESTORE_CUDA)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Machine code for Ampere, Hopper and Blackwell, and PTX for the driver to compile on others.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90 100-real)
  endif()
  enable_language(CUDA)
  add_library(wholestore_cuda MODULE ${cuda_sources})
  set_target_properties(wholestore_cuda PROPERTIES
    CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  if(WHOLESTORE_STRICT)
    # The kernels that move rows. Other files hold CUB's kernels too, some of which spill.
    set_source_files_properties(src/cuda/gather.cu src/cuda/scatter.cu src/cuda/scatter_add.cu
      src/cuda/optimizer.cu src/cuda/gradient_sums.cu src/cuda/decode.cu src/cuda/pool.cu
      PROPERTIES COMPILE_OPTIONS -Xptxas=-warn-spills,-warn-lmem-usage,-Werror)
  endif()
  if(WHOLESTORE_PTX_DIR)
    file(MAKE_DIRECTORY ${WHOLESTORE_PTX_DIR})
    target_compile_options(wholestore_cuda PRIVATE --keep --keep-dir=${WHOLESTORE_PTX_DIR})
  endif()
  target_link_libraries(wholestore_cuda PRIVATE wholestore raft_headers)
  target_link_options(wholestore_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  install(TARGETS wholestore_cuda LIBRARY DESTINATION ${WHOLESTORE_INSTALL_DIR})
endif()

if(WHOLESTORE_EMULATOR OR WHOLESTORE_TESTS)
  add_subdirectory(tests)
endif()
