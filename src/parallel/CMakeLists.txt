target_sources(lockstep PRIVATE buckets.cpp buffers.cpp ddp.cpp model.cpp replica.cpp)
