#pragma once

#include "data/render.h"
#include "lockstep/data.h"

namespace lockstep::data {

/// Whether a data set of this size may stay on a GPU: it leaves most of the memory to the model.
bool fits_on(at::Device device, size_t bytes);

/// Keeps images of one size on a GPU as bytes, where one kernel makes each batch. `pixels` holds them end to
/// end, interleaved. Nothing if they do not fit, or if the renderer does more than crop, flip and normalise.
std::optional<Dataset> images_on(at::Device device, const Renderer& renderer, const at::Tensor& pixels,
                                 Size size, const at::Tensor& targets);

}  // namespace lockstep::data
