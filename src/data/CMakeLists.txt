find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(CURL)
find_package(OpenSSL COMPONENTS Crypto)

# The files that need no LibTorch. They are not in lockstep_core, which would make the launcher load codecs.
add_library(lockstep_files OBJECT download.cpp image_file.cpp jpeg.cpp listing.cpp png.cpp render.cpp)
target_include_directories(lockstep_files PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_files PRIVATE lockstep_core lockstep_fmt JPEG::JPEG PNG::PNG ZLIB::ZLIB)
if(CURL_FOUND AND OpenSSL_FOUND)
  target_sources(lockstep_files PRIVATE transfer.cpp)
  target_link_libraries(lockstep_files PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  message(STATUS "Without libcurl and OpenSSL, Lockstep will not download data sets or weights")
  target_sources(lockstep_files PRIVATE no_transfer.cpp)
endif()

target_sources(lockstep PRIVATE cifar.cpp dataset.cpp host.cpp idx.cpp images.cpp loader.cpp open.cpp)
target_link_libraries(lockstep PRIVATE lockstep_files ZLIB::ZLIB)
