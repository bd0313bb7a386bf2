/* What an agent and its monitor say about the live device sources. */
#pragma once

/* The values of both enumerations are those of DeviceReport in control.proto. */
enum live_source {
    LIVE_NONE,
    LIVE_AUTO,
    LIVE_DRIVER,
    LIVE_MSPTI,
    LIVE_SOURCE_COUNT,
};

enum live_state {
    LIVE_OFF,
    LIVE_ON,
    LIVE_ABSENT,
    LIVE_WAITING,
    LIVE_BUSY,
    LIVE_FAILED,
    LIVE_STATE_COUNT,
};

#define LIVE_SOURCE_WORDS "off", "auto", "driver", "mspti"
#define LIVE_SOURCE_CHOICES "off, auto, driver or mspti"
#define LIVE_REASON_BYTES 200

#define RUNTIME_LIBRARY "libprofapi.so"
#define DRIVER_LIBRARY "libascend_hal.so"
#define MSPTI_LIBRARY "libmspti.so"
