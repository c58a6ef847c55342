target_sources(lockstep_core PRIVATE agent.cpp coordinator.cpp guard.cpp output.cpp program.cpp rendezvous.cpp
                                     signals.cpp store.cpp supervisor.cpp workers.cpp)
target_link_libraries(lockstep_core PRIVATE nlohmann_json::nlohmann_json)

# See TorchModule in store.h.
add_library(lockstep_store SHARED tcp_store.cpp)
target_include_directories(lockstep_store PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_store PRIVATE lockstep_core ${CMAKE_DL_LIBS})
lockstep_use_torch(lockstep_store PRIVATE)
target_link_libraries(lockstep PRIVATE lockstep_store)
