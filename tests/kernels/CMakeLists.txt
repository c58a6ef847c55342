lockstep_test(kernel_tests reduce_test.cpp)
target_link_libraries(kernel_tests PRIVATE hwy::hwy)
