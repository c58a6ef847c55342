target_sources(lockstep PRIVATE metrics.cpp passes.cpp sharded_update.cpp stages.cpp train_step.cpp)
