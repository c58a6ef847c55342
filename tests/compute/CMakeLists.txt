lockstep_test(compute_tests harness.cpp matmul_test.cpp)
target_link_libraries(compute_tests PRIVATE lockstep_compute hwy::hwy)
