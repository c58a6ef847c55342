target_sources(lockstep PRIVATE buckets.cpp buffers.cpp comm_hook.cpp data_parallel.cpp ddp.cpp model.cpp replica.cpp
                               roll_call.cpp stranger_watch.cpp sync_batch_norm.cpp)
