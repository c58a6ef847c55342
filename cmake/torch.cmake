# LibTorch, from the torch package of a Python installation.

include(${CMAKE_CURRENT_LIST_DIR}/import_torch.cmake)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Pip's build isolation hides the user's torch behind PYTHONPATH, which -E ignores.
foreach(flag "" -E)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${flag} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], end='')"
    OUTPUT_VARIABLE LOCKSTEP_TORCH_DIR ERROR_QUIET)
  if(LOCKSTEP_TORCH_DIR)
    break()
  endif()
endforeach()
if(NOT LOCKSTEP_TORCH_DIR)
  message(FATAL_ERROR "Lockstep is built against your own torch, and ${Python_EXECUTABLE} has none. Run\n"
                      "  pip install torch scikit-build-core\n"
                      "and give pip --no-build-isolation, or CMake -DPython_EXECUTABLE=/path/to/python.")
endif()
lockstep_import_torch(${LOCKSTEP_TORCH_DIR})
if(LOCKSTEP_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Lockstep needs torch 2.11 or later, and ${LOCKSTEP_TORCH_DIR} has ${LOCKSTEP_TORCH_VERSION}")
endif()

add_library(lockstep_pch OBJECT ${CMAKE_CURRENT_LIST_DIR}/pch.cpp)
target_link_libraries(lockstep_pch PRIVATE lockstep_torch)
target_precompile_headers(lockstep_pch PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h>)

# Links a target to LibTorch and compiles it with the shared precompiled header.
function(lockstep_use_torch target scope)
  target_link_libraries(${target} ${scope} lockstep_torch)
  target_precompile_headers(${target} REUSE_FROM lockstep_pch)
  lockstep_bundle(${target})
endfunction()
