target_sources(lockstep PRIVATE metrics.cpp sharded_update.cpp train_step.cpp)
