target_sources(lockstep_core PRIVATE chart.cpp history.cpp log_file.cpp report.cpp tensorboard.cpp)
target_sources(lockstep PRIVATE journal.cpp trace.cpp)
