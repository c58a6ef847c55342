target_sources(lockstep PRIVATE autocast.cpp metrics.cpp passes.cpp sharded_update.cpp train_step.cpp)
