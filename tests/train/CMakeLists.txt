lockstep_core_test(block_cache_test block_cache_test.cpp)
lockstep_test(train_test data_test.cpp ddp_test.cpp equivalence_test.cpp optim_test.cpp storage_test.cpp
              train_step_test.cpp)
