target_sources(lockstep_core PRIVATE atomic_file.cpp)
target_sources(lockstep PRIVATE safetensors.cpp weights.cpp)
target_link_libraries(lockstep PRIVATE nlohmann_json::nlohmann_json)
