#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/crop.h"
#include "kernels/update_rule.h"

namespace lockstep::cuda {

// A failure is left for cudaGetLastError.
void launch_updates(std::span<const kernels::UpdateJob> jobs, cudaStream_t stream);
void launch_crops(const kernels::CropJob& job, std::span<const kernels::CropSample> samples,
                  cudaStream_t stream);

}  // namespace lockstep::cuda
