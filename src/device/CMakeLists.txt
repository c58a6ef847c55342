target_sources(lockstep PRIVATE accelerator.cpp loop_source.cpp)
set_source_files_properties(loop_source.cpp TARGET_DIRECTORY lockstep PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(lockstep PRIVATE ${CMAKE_DL_LIBS})
