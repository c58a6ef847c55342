lockstep_test(layouts_test layouts_test.cpp traps_test.cpp)
