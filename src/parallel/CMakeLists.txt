file(GLOB parallel_sources CONFIGURE_DEPENDS *.cpp)
target_sources(lockstep PRIVATE ${parallel_sources})
