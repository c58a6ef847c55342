file(GLOB_RECURSE replay_sources CONFIGURE_DEPENDS *.cpp)
target_sources(lockstep PRIVATE ${replay_sources})
