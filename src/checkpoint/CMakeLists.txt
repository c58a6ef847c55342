target_sources(lockstep_core PRIVATE file_lock.cpp folder.cpp)
target_link_libraries(lockstep_core PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB)
target_sources(lockstep PRIVATE assembly.cpp checkpointer.cpp contents.cpp optimizer_state.cpp safetensors.cpp weights.cpp)
target_link_libraries(lockstep PRIVATE nlohmann_json::nlohmann_json)
