cmake_minimum_required(VERSION 3.25)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests, examples and benchmark peers" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_PYTHON "Build the Python package" ${PROJECT_IS_TOP_LEVEL})

option(LOCKSTEP_CUDA "Build the GPU module, if nvcc and a CUDA build of torch are there" ON)

include(cmake/settings.cmake)
include(cmake/bundles.cmake)
include(cmake/torch.cmake)
include(cmake/dependencies.cmake)

# The layers that need no LibTorch. They compile fast, and the launcher starts without loading it.
add_library(lockstep_core SHARED)
configure_file(cmake/version.h.in include/lockstep/version.h)
target_include_directories(lockstep_core PUBLIC include ${PROJECT_BINARY_DIR}/include PRIVATE src)
target_compile_features(lockstep_core PUBLIC cxx_std_20)
target_link_libraries(lockstep_core PUBLIC Threads::Threads PRIVATE lockstep_fmt)

add_library(lockstep SHARED)
add_library(lockstep::lockstep ALIAS lockstep)
target_include_directories(lockstep PRIVATE src)
target_link_libraries(lockstep PUBLIC lockstep_core)
lockstep_use_torch(lockstep PUBLIC)

foreach(layer support kernels compute device replay shm cluster launch comm data parallel optim step checkpoint
              journal cli)
  add_subdirectory(src/${layer})
endforeach()

if(LOCKSTEP_CUDA)
  add_subdirectory(src/cuda)
endif()
if(LOCKSTEP_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/install.cmake)
if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
