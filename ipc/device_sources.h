/* The live device sources and their states, as the agent and the monitor name them. */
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

/* The sources' names as users type them: in enum live_source's order, and listed for messages. */
#define LIVE_SOURCE_WORDS "off", "auto", "driver", "mspti"
#define LIVE_SOURCE_CHOICES "off, auto, driver or mspti"
_Static_assert(sizeof((const char *[]){LIVE_SOURCE_WORDS}) == LIVE_SOURCE_COUNT * sizeof(char *),
               "each live source needs a word");

#define LIVE_REASON_BYTES 200
