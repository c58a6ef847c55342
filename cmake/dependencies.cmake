# Libraries from the system, or from any prefix in CMAKE_PREFIX_PATH.

find_package(Threads REQUIRED)
find_package(hwy REQUIRED)
find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_path(HWLOC_CONFIG_DIR hwloc/autogen/config.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
add_library(lockstep_hwloc INTERFACE)
target_include_directories(lockstep_hwloc SYSTEM INTERFACE ${HWLOC_INCLUDE_DIR} ${HWLOC_CONFIG_DIR})
target_link_libraries(lockstep_hwloc INTERFACE ${HWLOC_LIBRARY})
