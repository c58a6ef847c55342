lockstep_test(compute_tests attention_test.cpp harness.cpp matmul_test.cpp window_test.cpp)
target_link_libraries(compute_tests PRIVATE lockstep_compute hwy::hwy)
