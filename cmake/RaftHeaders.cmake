# The target `raft_headers`: RAFT and what it includes, from their wheels. Nothing is linked.

add_library(raft_headers INTERFACE)

function(use_headers name header)
  find_path(WHOLESTORE_${name}_DIR ${header} HINTS ${WHOLESTORE_HEADERS} PATH_SUFFIXES ${ARGN})
  if(NOT WHOLESTORE_${name}_DIR)
    message(FATAL_ERROR "${header} was not found under '${WHOLESTORE_HEADERS}'. "
                        "docs/install.md lists the wheels that the CUDA backend is built with.")
  endif()
  set(folders ${raft_folders} ${WHOLESTORE_${name}_DIR})
  set(raft_folders ${folders} PARENT_SCOPE)
endfunction()

use_headers(CCCL cub/cub.cuh librmm/include/rapids include/rapids)
use_headers(RMM rmm/device_uvector.hpp librmm/include include)
use_headers(RAFT raft/random/rng_state.hpp libraft/include include)
use_headers(LOGGER rapids_logger/logger.hpp rapids_logger/include include)
use_headers(CURAND curand_kernel.h nvidia/cu13/include nvidia/curand/include include)

# nvcc puts the toolkit's own CCCL, which is too old for RAFT, in front of system folders.
target_compile_options(raft_headers INTERFACE
  $<$<COMPILE_LANGUAGE:CUDA>:-I${WHOLESTORE_CCCL_DIR} --expt-extended-lambda --expt-relaxed-constexpr>
  "$<$<COMPILE_LANGUAGE:CXX>:SHELL:-isystem ${WHOLESTORE_CCCL_DIR}>")
list(POP_FRONT raft_folders)
target_include_directories(raft_headers SYSTEM INTERFACE ${raft_folders})
