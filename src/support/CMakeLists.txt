target_sources(lockstep_core PRIVATE descriptor.cpp)
