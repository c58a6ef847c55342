lockstep_core_test(cluster_test cluster_test.cpp)

# Stands in for the NVIDIA driver's library, for tests that put its folder in LD_LIBRARY_PATH.
add_library(fake_nvml SHARED fake_nvml.cpp)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                                           LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fake_nvml)
