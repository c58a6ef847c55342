file(GLOB_RECURSE replay_sources CONFIGURE_DEPENDS *.cpp)
target_sources(lockstep PRIVATE ${replay_sources})

# Most of the compiler needs no LibTorch, and builds far faster without its header.
file(GLOB plain_sources passes/*.cpp)
set_source_files_properties(
  ${plain_sources} graph.cpp indexing.cpp loop_algebra.cpp slices.cpp lower/bindings.cpp lower/builder.cpp
  lower/expression.cpp
  TARGET_DIRECTORY lockstep PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
