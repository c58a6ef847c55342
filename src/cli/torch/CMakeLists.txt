# The subcommands that need LibTorch. They see the public headers alone, like any user's program.
add_executable(lockstep-torch bench_collective.cpp bench_train.cpp inference.cpp main.cpp model_card.cpp models.cpp placement.cpp progress.cpp run_folder.cpp train.cpp workloads.cpp)
set_target_properties(lockstep-torch PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec)
target_link_libraries(lockstep-torch PRIVATE lockstep CLI11::CLI11 nlohmann_json::nlohmann_json)
lockstep_use_torch(lockstep-torch PRIVATE)
