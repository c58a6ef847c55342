target_sources(lockstep_core PRIVATE descriptor.cpp)
target_sources(lockstep_core PRIVATE block_cache.cpp)
target_sources(lockstep PRIVATE memory.cpp)
