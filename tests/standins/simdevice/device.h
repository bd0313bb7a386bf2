// What the operators and the backend need of the device that PyTorch sees.
#pragma once

#include "timeline.h"

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace sim
{

constexpr auto DEVICE_TYPE = c10::DeviceType::PrivateUse1;
// As on a real host, a rank uses one of them, and a new thread begins on device 0.
constexpr int DEVICE_COUNT = 8;

// An index of -1 is the calling thread's current device.
c10::Stream current_stream(c10::DeviceIndex device = -1);
c10::Stream new_stream(c10::DeviceIndex device);
StreamKey key_of(const c10::Stream &stream);

c10::Allocator *device_allocator();
void resize_storage(const c10::Storage &storage, size_t bytes);

} // namespace sim
