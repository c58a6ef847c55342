target_sources(lockstep PRIVATE group.cpp)
