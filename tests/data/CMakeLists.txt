lockstep_test(data_test images_test.cpp)

add_executable(data_probe probe.cpp)
set_target_properties(data_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(data_probe PRIVATE lockstep)
lockstep_use_torch(data_probe PRIVATE)
