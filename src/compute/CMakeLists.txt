find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE compute_sources CONFIGURE_DEPENDS *.cpp)
add_library(lockstep_compute SHARED ${compute_sources})
target_include_directories(lockstep_compute PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_compute PRIVATE lockstep_core hwy::hwy OpenMP::OpenMP_CXX)
target_compile_options(lockstep_compute PRIVATE -fno-math-errno)
# Processors that lack AVX2 get the portable code.
target_compile_definitions(lockstep_compute PRIVATE "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")
target_link_libraries(lockstep PRIVATE lockstep_compute)

# Without Xbyak, and on other processors, fused loops are interpreted throughout.
find_path(XBYAK_INCLUDE_DIR xbyak/xbyak.h)
if(XBYAK_INCLUDE_DIR AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_include_directories(lockstep_compute SYSTEM PRIVATE ${XBYAK_INCLUDE_DIR})
  set_source_files_properties(loops/assembler.cpp PROPERTIES COMPILE_DEFINITIONS LOCKSTEP_XBYAK)
endif()
