target_sources(lockstep_core PRIVATE board.cpp engine.cpp hierarchy.cpp links.cpp network.cpp sequencer.cpp)

target_sources(lockstep PRIVATE autograd.cpp backend.cpp connect.cpp gloo_wire.cpp group.cpp init.cpp spawn.cpp
                                stop.cpp tensors.cpp)
target_include_directories(lockstep PRIVATE gloo_declarations)
target_sources(lockstep PRIVATE agreement.cpp background.cpp cards.cpp device_collectives.cpp pick_device.cpp)
