# liblockstep_cuda.so, which the library loads where there is a GPU. It links the CUDA libraries that torch
# itself loads, so the toolkit gives only nvcc and headers.

find_program(NVCC_PROGRAM nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
file(STRINGS ${LOCKSTEP_TORCH_DIR}/version.py torch_cuda REGEX "^cuda.*'[0-9]+\\.")
if(NOT NVCC_PROGRAM OR NOT torch_cuda MATCHES "'([0-9]+)\\.")
  message(STATUS "Without nvcc and a CUDA build of torch, Lockstep will not use GPUs")
  return()
endif()
set(major ${CMAKE_MATCH_1})
execute_process(COMMAND ${NVCC_PROGRAM} --version OUTPUT_VARIABLE nvcc_version)
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_cuda "${torch_cuda}")
string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" nvcc_version "${nvcc_version}")
# Earlier runtimes cannot load what NVRTC has compiled.
if(NOT nvcc_version MATCHES "^${major}\\." OR nvcc_version VERSION_LESS 12.8 OR torch_cuda VERSION_LESS 12.8)
  message(WARNING "torch has CUDA ${torch_cuda} and ${NVCC_PROGRAM} has ${nvcc_version}, so Lockstep will not use "
                  "GPUs: for those, both must be 12.8 or later, and of one major version")
  return()
endif()

execute_process(COMMAND ${NVCC_PROGRAM} --dryrun -c none.cu ERROR_VARIABLE nvcc_settings OUTPUT_QUIET)
string(REGEX MATCH "TOP=([^\n]*)" _ "${nvcc_settings}")
set(wheels ${LOCKSTEP_TORCH_DIR}/../nvidia)
set(prefixes ${wheels}/cu${major} ${wheels}/cuda_runtime ${wheels}/cuda_nvrtc ${wheels}/nccl ${CMAKE_MATCH_1})
find_path(CUDA_INCLUDE_DIR crt/host_defines.h HINTS ${prefixes} PATH_SUFFIXES include REQUIRED)
find_path(NVRTC_INCLUDE_DIR nvrtc.h HINTS ${prefixes} PATH_SUFFIXES include REQUIRED)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${prefixes} PATH_SUFFIXES include REQUIRED)
find_library(CUDART_LIBRARY libcudart.so.${major} HINTS ${prefixes} PATH_SUFFIXES lib lib64 REQUIRED)
find_library(NVRTC_LIBRARY libnvrtc.so.${major} HINTS ${prefixes} PATH_SUFFIXES lib lib64 REQUIRED)
find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${prefixes} PATH_SUFFIXES lib lib64 REQUIRED)

# Other GPUs from Turing on get their code from the driver.
add_custom_command(
  OUTPUT kernels.o
  COMMAND ${NVCC_PROGRAM} -std=c++20 -O3 -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler -fPIC --expt-relaxed-constexpr
          -gencode arch=compute_75,code=compute_75 -gencode arch=compute_80,code=sm_80
          -gencode arch=compute_90,code=sm_90 -I${PROJECT_SOURCE_DIR}/src -MD -MF kernels.d
          -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu -o ${CMAKE_CURRENT_BINARY_DIR}/kernels.o
  DEPENDS kernels.cu
  DEPFILE kernels.d)

add_library(lockstep_cuda_headers INTERFACE)
target_include_directories(lockstep_cuda_headers SYSTEM INTERFACE ${CUDA_INCLUDE_DIR} ${NVRTC_INCLUDE_DIR}
                                                                  ${NCCL_INCLUDE_DIR})

add_library(lockstep_cuda SHARED accelerator.cpp loop_kernel.cpp nccl_link.cpp kernels.o)
target_include_directories(lockstep_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(
  lockstep_cuda PRIVATE lockstep lockstep_cuda_headers ${CUDART_LIBRARY} ${NVRTC_LIBRARY} ${NCCL_LIBRARY}
                        ${LOCKSTEP_TORCH_DIR}/lib/libtorch_cuda.so ${LOCKSTEP_TORCH_DIR}/lib/libc10_cuda.so)
target_link_options(lockstep_cuda PRIVATE -Wl,--no-undefined)
lockstep_use_torch(lockstep_cuda PRIVATE)
