#pragma once

/// For arithmetic that the kernels of the CPU and of a GPU share.
#ifdef __CUDACC__
#define LOCKSTEP_ELEMENTWISE __host__ __device__ __forceinline__
#else
#define LOCKSTEP_ELEMENTWISE [[gnu::always_inline]] inline
#endif
