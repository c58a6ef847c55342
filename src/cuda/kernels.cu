// Each launch takes its jobs among its arguments, of which there may be 4 KiB, so nothing is copied before
// it.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "cuda/kernels.h"
#include "support/arithmetic.h"

namespace lockstep::cuda {
namespace {

using kernels::CropJob;
using kernels::CropSample;
using kernels::DType;
using kernels::UpdateJob;

constexpr int kThreads = 256;
// Enough for a block to outlast its search for its job.
constexpr int64_t kUpdatedByBlock = 8 * kThreads;

struct Updates {
  static constexpr size_t kMost = 24;

  UpdateJob jobs[kMost];
  // The first block of the next job.
  unsigned ends[kMost];
};

struct Crops {
  static constexpr size_t kMost = 224;

  CropJob job;
  CropSample samples[kMost];
  int64_t first;
};

static_assert(sizeof(Updates) <= 4096 && sizeof(Crops) <= 4096);

template <class Stored, class T>
__device__ void update_block(const UpdateJob& job, int64_t begin) {
  const kernels::UpdateRule<T> rule = job.rule.as<T>();
  const int64_t end = min(begin + kUpdatedByBlock, job.count);
  for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) job.apply<Stored>(rule, i);
}

__global__ void __launch_bounds__(kThreads) update(const __grid_constant__ Updates updates) {
  int index = 0;
  while (blockIdx.x >= updates.ends[index]) ++index;
  const UpdateJob& job = updates.jobs[index];
  const int64_t begin = (blockIdx.x - (index == 0 ? 0 : updates.ends[index - 1])) * kUpdatedByBlock;
  if (job.dtype == DType::Float32) update_block<float, float>(job, begin);
  if (job.dtype == DType::Float64) update_block<double, double>(job, begin);
  if (job.dtype == DType::BFloat16) update_block<__nv_bfloat16, float>(job, begin);
  if (job.dtype == DType::Float16) update_block<__half, float>(job, begin);
}

__global__ void __launch_bounds__(kThreads) crop(const __grid_constant__ Crops crops) {
  const int element = blockIdx.x * kThreads + threadIdx.x;
  if (element < crops.job.elements())
    crops.job.write(crops.samples[blockIdx.y], crops.first + blockIdx.y, element);
}

}  // namespace

void launch_updates(std::span<const UpdateJob> jobs, cudaStream_t stream) {
  for (size_t first = 0; first < jobs.size(); first += Updates::kMost) {
    Updates updates{};
    unsigned blocks = 0;
    for (size_t i = 0; i < std::min(Updates::kMost, jobs.size() - first); ++i) {
      updates.jobs[i] = jobs[first + i];
      updates.ends[i] = blocks += divide_up(jobs[first + i].count, kUpdatedByBlock);
    }
    if (blocks > 0) update<<<blocks, kThreads, 0, stream>>>(updates);
  }
}

void launch_crops(const CropJob& job, std::span<const CropSample> samples, cudaStream_t stream) {
  for (size_t first = 0; first < samples.size(); first += Crops::kMost) {
    const size_t count = std::min(Crops::kMost, samples.size() - first);
    Crops crops{job, {}, static_cast<int64_t>(first)};
    std::copy_n(&samples[first], count, crops.samples);
    crop<<<dim3(divide_up(job.elements(), kThreads), count), kThreads, 0, stream>>>(crops);
  }
}

}  // namespace lockstep::cuda
