lockstep_test(comm_tests collectives_test.cpp diagnosis_test.cpp groups_test.cpp messages_test.cpp)
