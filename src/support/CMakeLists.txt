target_sources(lockstep_core PRIVATE atomic_file.cpp block_cache.cpp descriptor.cpp timeline.cpp)
target_sources(lockstep PRIVATE memory.cpp)
