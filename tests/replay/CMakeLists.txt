lockstep_core_test(replay_passes_test loops_test.cpp passes_test.cpp)
target_link_libraries(replay_passes_test PRIVATE lockstep lockstep_compute hwy::hwy)
lockstep_test(replay_step_test step_test.cpp)
