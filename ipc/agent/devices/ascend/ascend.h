/* Huawei Ascend: all that code outside this folder may use. */
#pragma once

#define RUNTIME_LIBRARY "libprofapi.so"
#define DRIVER_LIBRARY "libascend_hal.so"
#define MSPTI_LIBRARY "libmspti.so"

extern const struct live_vendor ascend_vendor;
