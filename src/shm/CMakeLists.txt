target_sources(lockstep_core PRIVATE call.cpp doorbell.cpp handoff.cpp heap.cpp host.cpp host_collectives.cpp
                                     mailbox.cpp segment.cpp)
