lockstep_test(checkpoint_test checkpoint_test.cpp)
target_compile_definitions(checkpoint_test PRIVATE STORED_CHECKPOINTS="${CMAKE_CURRENT_SOURCE_DIR}/version-1")
