target_sources(lockstep PRIVATE dataset.cpp idx.cpp loader.cpp)
target_link_libraries(lockstep PRIVATE ZLIB::ZLIB)
