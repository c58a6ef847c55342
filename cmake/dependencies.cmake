# Libraries come from the system, or from any prefix in CMAKE_PREFIX_PATH. Those that build along with Lockstep
# are fetched if they are missing.

find_package(Threads REQUIRED)
find_package(ZLIB QUIET)
find_package(JPEG QUIET)
find_package(PNG QUIET)
find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_path(HWLOC_CONFIG_DIR hwloc/autogen/config.h)
find_library(HWLOC_LIBRARY hwloc)
if(NOT (ZLIB_FOUND AND JPEG_FOUND AND PNG_FOUND AND HWLOC_INCLUDE_DIR AND HWLOC_CONFIG_DIR AND HWLOC_LIBRARY))
  message(FATAL_ERROR "Lockstep needs the headers of hwloc, zlib, libjpeg and libpng. Run one of\n"
                      "  apt-get install libhwloc-dev zlib1g-dev libjpeg-dev libpng-dev libcurl4-openssl-dev libssl-dev\n"
                      "  dnf install hwloc-devel zlib-devel libjpeg-turbo-devel libpng-devel libcurl-devel openssl-devel")
endif()
add_library(lockstep_hwloc INTERFACE)
target_include_directories(lockstep_hwloc SYSTEM INTERFACE ${HWLOC_INCLUDE_DIR} ${HWLOC_CONFIG_DIR})
target_link_libraries(lockstep_hwloc INTERFACE ${HWLOC_LIBRARY})

include(FetchContent)

macro(lockstep_fetch name debian_package repository tag)
  message(NOTICE "Fetching ${name} ${tag}. Without a network, first run: apt-get install ${debian_package}")
  FetchContent_Declare(${name} URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz SYSTEM ${ARGN})
  FetchContent_MakeAvailable(${name})
endmacro()

macro(lockstep_find_or_fetch name target)
  if(NOT TARGET ${target})
    find_package(${name} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target})
    lockstep_fetch(${name} ${ARGN})
  endif()
endmacro()

set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
set(HWY_FORCE_STATIC_LIBS ON)
lockstep_find_or_fetch(hwy hwy::hwy libhwy-dev google/highway 1.0.3)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
lockstep_find_or_fetch(CLI11 CLI11::CLI11 libcli11-dev CLIUtils/CLI11 v2.4.1)
lockstep_find_or_fetch(nlohmann_json nlohmann_json::nlohmann_json nlohmann-json3-dev nlohmann/json v3.11.3)

find_path(XBYAK_INCLUDE_DIR xbyak/xbyak.h)
if(NOT XBYAK_INCLUDE_DIR AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT FETCHCONTENT_FULLY_DISCONNECTED)
  # Only its headers are used, and that subfolder has no CMake project.
  lockstep_fetch(xbyak libxbyak-dev herumi/xbyak v6.68 SOURCE_SUBDIR xbyak)
  set(XBYAK_INCLUDE_DIR ${xbyak_SOURCE_DIR})
endif()
