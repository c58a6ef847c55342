target_sources(lockstep PRIVATE lr_schedule.cpp optimizer.cpp update.cpp)
