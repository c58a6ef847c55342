#pragma once

// Enough of CUDA to run a generated loop on the host. A block's threads are coroutines, which take turns at
// each
// __syncthreads().

#include <ucontext.h>

// NOLINTBEGIN(bugprone-reserved-identifier, misc-definitions-in-headers)
#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
#define __uint_as_float(bits) __builtin_bit_cast(float, static_cast<unsigned>(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __fadd_rn(a, b) ((a) + (b))
#define __fmul_rn(a, b) ((a) * (b))

extern "C" float expf(float), logf(float), tanhf(float), erfcf(float), sqrtf(float), fabsf(float),
    fmaf(float, float, float);

static struct {
  unsigned x, y;
} threadIdx, blockIdx;

constexpr unsigned kThreads = 256;
static ucontext_t scheduler, threads[kThreads];
static bool is_waiting;

static void __syncthreads() {
  is_waiting = true;
  swapcontext(&threads[threadIdx.x], &scheduler);
}

extern "C" void launch(void (*kernel)(), unsigned blocks, unsigned parts) {
  static char stacks[kThreads][16 << 10];
  for (blockIdx.y = 0; blockIdx.y < parts; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (unsigned i = 0; i < kThreads; ++i) {
        getcontext(&threads[i]);
        threads[i].uc_stack = {stacks[i], 0, sizeof stacks[i]};
        threads[i].uc_link = &scheduler;
        makecontext(&threads[i], kernel, 0);
      }
      do {
        is_waiting = false;
        for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x)
          swapcontext(&scheduler, &threads[threadIdx.x]);
      } while (is_waiting);
    }
  }
}

extern "C" {
void** arguments;
}

template <class... Pointers>
static void call(void (*kernel)(Pointers...)) {
  struct InOrder {
    InOrder(void (*kernel)(Pointers...), Pointers... pointers) { kernel(pointers...); }
  };
  void** next = arguments;
  InOrder{kernel, static_cast<Pointers>(*next++)...};
}
// NOLINTEND(bugprone-reserved-identifier, misc-definitions-in-headers)
