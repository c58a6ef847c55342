#pragma once

namespace lockstep {

/// Makes LibTorch take CPU tensors from a cache on huge pages, so that a repeated step takes no page faults.
/// init() calls this. Tensors that exist already stay valid.
void use_caching_allocator();

/// Returns the cache's free memory to the system.
void empty_cache();

}  // namespace lockstep
