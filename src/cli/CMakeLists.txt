# The command does not link LibTorch, so that `lockstep run` starts at once. The subcommands that need it are
# a second program.
add_executable(lockstep_command info.cpp main.cpp report.cpp run.cpp run_flags.cpp)
set_target_properties(lockstep_command PROPERTIES OUTPUT_NAME lockstep)
target_include_directories(lockstep_command PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(lockstep_command PRIVATE LOCKSTEP_PYTHON="${Python_EXECUTABLE}")
target_link_libraries(lockstep_command PRIVATE lockstep_core lockstep_fmt nlohmann_json::nlohmann_json)
add_dependencies(lockstep_command lockstep_store)

add_subdirectory(torch)
