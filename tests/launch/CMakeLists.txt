lockstep_core_test(coordinator_test coordinator_test.cpp)
lockstep_test(spawn_test spawn_test.cpp)

# The C++ worker of the tests that use a launcher.
add_executable(launch_probe probe.cpp)
set_target_properties(launch_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(launch_probe PRIVATE lockstep)
lockstep_use_torch(launch_probe PRIVATE)
