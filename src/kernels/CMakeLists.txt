file(GLOB kernel_sources CONFIGURE_DEPENDS *.cpp)
add_library(lockstep_kernels OBJECT ${kernel_sources})
target_include_directories(lockstep_kernels PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_kernels PUBLIC hwy::hwy)
# Without contraction, a loop's vector body and its tail round alike, on every instruction set.
target_compile_options(lockstep_kernels PRIVATE -O3 -ffp-contract=off -fno-math-errno)
# Processors that lack AVX2 get the portable code.
target_compile_definitions(lockstep_kernels PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")
target_link_libraries(lockstep_core PRIVATE lockstep_kernels)
