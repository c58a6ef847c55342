target_sources(lockstep PRIVATE loss_scale.cpp metrics.cpp passes.cpp sharded_update.cpp stages.cpp train_step.cpp)
