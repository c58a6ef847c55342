lockstep_test(device_test comm_test.cpp loops_test.cpp training_test.cpp ../support/simulated_accelerator.cpp
              ../support/simulated_gpu.cpp)
target_link_libraries(device_test PRIVATE lockstep_compute ${CMAKE_DL_LIBS})
configure_file(emulator.h.in emulator.h)
target_include_directories(device_test PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

if(TARGET lockstep_cuda)
  lockstep_core_test(nvrtc_test nvrtc_test.cpp)
  target_link_libraries(nvrtc_test PRIVATE lockstep lockstep_compute lockstep_cuda)
endif()
