lockstep_test(parsers_test inputs_test.cpp parsers.cpp)
target_link_libraries(parsers_test PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json)
set_source_files_properties(inputs_test.cpp PROPERTIES COMPILE_DEFINITIONS
                                                       LOCKSTEP_FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/inputs")
