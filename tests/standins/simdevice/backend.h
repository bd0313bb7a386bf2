#pragma once

#include "communicator.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace sim
{

// `link_scale` multiplies the length of this member's transfers in this group.
struct Group {
    std::shared_ptr<Communicator> communicator;
    std::atomic<double> link_scale = 1;
};

c10::intrusive_ptr<c10d::Backend> make_backend(std::shared_ptr<Group> group, int rank, int size);

} // namespace sim
