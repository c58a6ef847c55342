# LibTorch's targets, for Lockstep's own build and for programs that find it installed.
#
# find_package(Torch) on a CUDA wheel demands a CUDA toolkit, so its CPU libraries are imported directly.

# Defines lockstep_fmt, lockstep_torch and LOCKSTEP_TORCH_VERSION from the folder of a torch package.
function(lockstep_import_torch folder)
  file(READ ${folder}/version.py text)
  string(REGEX MATCH "__version__ = .([^+'\"]+)" _ "${text}")
  set(LOCKSTEP_TORCH_VERSION ${CMAKE_MATCH_1} PARENT_SCOPE)

  add_library(lockstep_fmt INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep_fmt INTERFACE ${folder}/include)
  target_compile_definitions(lockstep_fmt INTERFACE FMT_HEADER_ONLY)

  add_library(lockstep_torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(lockstep_torch INTERFACE ${folder}/include/torch/csrc/api/include)
  target_compile_definitions(lockstep_torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
  target_link_libraries(lockstep_torch INTERFACE lockstep_fmt ${folder}/lib/libtorch_cpu.so ${folder}/lib/libc10.so)
endfunction()
