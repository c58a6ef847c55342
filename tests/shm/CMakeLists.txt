# The layers below Group, with threads as ranks so that the sanitizers see every side of the shared memory.
get_target_property(core_sources lockstep_core SOURCES)
list(FILTER core_sources INCLUDE REGEX "/src/(support|shm|comm)/")
list(APPEND core_sources ${PROJECT_SOURCE_DIR}/src/kernels/buffer.cpp ${PROJECT_SOURCE_DIR}/src/kernels/reduce.cpp)

foreach(sanitizers thread address,undefined)
  string(REGEX REPLACE ",.*" "" name "${sanitizers}")
  set(name ${name}_sanitizer_tests)
  add_executable(${name} sanitizer_test.cpp ${core_sources})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                                             ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(${name} PRIVATE HWY_COMPILE_ONLY_STATIC)
  # ThreadSanitizer warns that it ignores fences. Ours only keep a sleeper from missing its bell, and order no data.
  target_compile_options(${name} PRIVATE -O0 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all
                                         $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE hwy::hwy lockstep_fmt GTest::gmock GTest::gtest_main)
  # Older sanitizers cannot start under the wider address randomisation of newer kernels.
  add_test(NAME ${name} COMMAND setarch --addr-no-randomize $<TARGET_FILE:${name}> --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endforeach()
