# The test builds this program against an installation. This target is for editors and linters.
add_executable(installed_sum EXCLUDE_FROM_ALL project/sum.cpp)
target_link_libraries(installed_sum PRIVATE lockstep::lockstep)
