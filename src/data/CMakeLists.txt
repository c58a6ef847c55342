find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(CURL)
find_package(OpenSSL COMPONENTS Crypto)

# The files that need no LibTorch. They are not in lockstep_core, which would make the launcher load codecs.
add_library(lockstep_files OBJECT download.cpp image_file.cpp image_tree.cpp jpeg.cpp listing.cpp png.cpp render.cpp)
target_include_directories(lockstep_files PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(lockstep_files PRIVATE lockstep_core lockstep_fmt JPEG::JPEG PNG::PNG ZLIB::ZLIB)
# Debian keeps configuration headers in a folder for each architecture, which these modules do not look for.
find_path(JPEG_CONFIG_DIR jconfig.h REQUIRED)
target_include_directories(lockstep_files SYSTEM PRIVATE ${JPEG_CONFIG_DIR})
if(CURL_FOUND AND OpenSSL_FOUND)
  find_path(OPENSSL_CONFIG_DIR openssl/opensslconf.h REQUIRED)
  target_include_directories(lockstep_files SYSTEM PRIVATE ${OPENSSL_CONFIG_DIR})
  target_sources(lockstep_files PRIVATE transfer.cpp)
  target_link_libraries(lockstep_files PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  message(STATUS "Without libcurl and OpenSSL, Lockstep will not download data sets or weights")
  target_compile_definitions(lockstep_files PRIVATE LOCKSTEP_NO_DOWNLOADS)
endif()

target_sources(lockstep PRIVATE cifar.cpp dataset.cpp host.cpp idx.cpp images.cpp loader.cpp on_device.cpp open.cpp)
target_link_libraries(lockstep PRIVATE lockstep_files ZLIB::ZLIB)
