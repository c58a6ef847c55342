find_package(GTest REQUIRED)

# A GoogleTest program of the layers that need no LibTorch.
function(lockstep_core_test name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE lockstep_core lockstep_fmt GTest::gmock GTest::gtest_main)
  # Tests spend their time in the libraries, and optimising them would double the time to build.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_library(test_support OBJECT support/ranks.cpp)
target_link_libraries(test_support PUBLIC lockstep GTest::gmock)
target_compile_options(test_support PRIVATE -O0)
target_precompile_headers(test_support PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h> <gmock/gmock.h>)

# A GoogleTest program on LibTorch, which can start ranks.
function(lockstep_test name)
  lockstep_core_test(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  target_precompile_headers(${name} REUSE_FROM test_support)
  lockstep_bundle(${name})
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
