#pragma once

#include "device/accelerator.h"

namespace lockstep::cuda {

std::unique_ptr<device::Link> connect_nccl(const device::LinkOptions& options);

/// Compiles in the background, and once for each text, so a program's loops are ready in about the time of
/// one.
std::unique_ptr<compute::Kernel> compile_loop(const compute::Loop& loop);

/// Machine code for a GPU of this compute capability, such as 90. It needs no GPU.
std::string compile_source(const std::string& text, int capability);

}  // namespace lockstep::cuda
