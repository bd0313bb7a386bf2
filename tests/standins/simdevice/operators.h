#pragma once

#include <ATen/core/Tensor.h>

namespace sim
{

// A CPU tensor that shares the memory of `tensor`, and must not outlive it. Using it takes no
// device time.
at::Tensor host_view(const at::Tensor &tensor);

} // namespace sim
