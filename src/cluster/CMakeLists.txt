target_sources(lockstep_core PRIVATE gpus.cpp job.cpp network.cpp node_list.cpp text.cpp topology.cpp)
target_link_libraries(lockstep_core PRIVATE lockstep_hwloc ${CMAKE_DL_LIBS})
