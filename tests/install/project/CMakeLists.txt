# A user's project. With LOCKSTEP_URL it builds Lockstep too, and otherwise it finds it installed.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(LOCKSTEP_URL)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${LOCKSTEP_URL} GIT_TAG ${LOCKSTEP_TAG})
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
endif()

add_executable(sum sum.cpp)
target_link_libraries(sum PRIVATE lockstep::lockstep)
