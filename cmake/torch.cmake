# LibTorch, from the torch package of a Python installation.
#
# find_package(Torch) on a CUDA wheel demands a CUDA toolkit, so its CPU libraries are imported directly.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE LOCKSTEP_TORCH_DIR RESULT_VARIABLE torch_missing ERROR_QUIET)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch package: install it, or set Python_EXECUTABLE")
endif()

add_library(lockstep_fmt INTERFACE)
target_include_directories(lockstep_fmt SYSTEM INTERFACE ${LOCKSTEP_TORCH_DIR}/include)
target_compile_definitions(lockstep_fmt INTERFACE FMT_HEADER_ONLY)

add_library(lockstep_torch INTERFACE)
target_include_directories(lockstep_torch SYSTEM INTERFACE ${LOCKSTEP_TORCH_DIR}/include/torch/csrc/api/include)
target_compile_definitions(lockstep_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_libraries(lockstep_torch INTERFACE lockstep_fmt ${LOCKSTEP_TORCH_DIR}/lib/libtorch_cpu.so
                                               ${LOCKSTEP_TORCH_DIR}/lib/libc10.so)

add_library(lockstep_pch OBJECT ${CMAKE_CURRENT_LIST_DIR}/pch.cpp)
target_link_libraries(lockstep_pch PRIVATE lockstep_torch)
target_precompile_headers(lockstep_pch PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h>)

# Links a target to LibTorch and compiles it with the shared precompiled header.
function(lockstep_use_torch target scope)
  target_link_libraries(${target} ${scope} lockstep_torch)
  target_precompile_headers(${target} REUSE_FROM lockstep_pch)
endfunction()
