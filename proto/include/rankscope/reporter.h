/*
 * The part of librankscope-agent.so that receives what the Ascend runtime reports on the host.
 * docs/ascend.md describes it.
 *
 * Any thread may call any function, also after fork(). They copy their input, and only the agent's
 * first call may wait (see agent.h). With no monitor they succeed, and keep only what stays valid.
 */
#ifndef RANKSCOPE_REPORTER_H
#define RANKSCOPE_REPORTER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Results, numbered as the vendor's. A full ring is no failure: its losses become a Gap. */
enum {
    RANKSCOPE_REPORT_OK = 0,
    RANKSCOPE_REPORT_REFUSED = 5,
};

/* The sizes of the vendor's records. Each begins with the two bytes 0x5a. */
enum {
    RANKSCOPE_API_BYTES = 40,         /* MsprofApi and MsprofEvent */
    RANKSCOPE_COMPACT_BYTES = 64,     /* MsprofCompactInfo */
    RANKSCOPE_ADDITIONAL_BYTES = 256, /* MsprofAdditionalInfo */
};

/* `aging` is 0 for a record that stays valid, such as a task of a loaded graph. */
int32_t rankscope_report_api(uint32_t aging, const void *record);
int32_t rankscope_report_event(uint32_t aging, const void *record);
int32_t rankscope_report_compact(uint32_t aging, const void *record, uint32_t length);
/* A record under 256 bytes is padded. One of 257 bytes to 64 KiB is accepted but not decoded. */
int32_t rankscope_report_additional(uint32_t aging, const void *record, uint32_t length);

/* Names the Api records of this level and type. */
int32_t rankscope_report_type(uint16_t level, uint32_t type, const char *name, size_t length);
/* Returns the vendor's hash of a text, and remembers the text. UINT64_MAX for an empty text. */
uint64_t rankscope_report_hash(const char *text, size_t length);

/* 1 if rankscope_reporter_clock() was given a counter other than CLOCK_MONOTONIC_RAW. */
int8_t rankscope_report_uses_counter(void);

struct rankscope_device_state {
    uint32_t chip_id, device_id;
    uint8_t is_open;
};

/* Takes a struct rankscope_device_state. */
int32_t rankscope_report_device(void *state, uint32_t length);

/*
 * Sets the counter that timestamps the records: normally MsprofSysCycleTime. NULL, the default,
 * means CLOCK_MONOTONIC_RAW in nanoseconds. If `frequency_hz` is 0 it is measured, in up to 5 ms.
 * The agent keeps the counter anchored to the wall clock, until rankscope_device_clock() sets the
 * host's clock. Returns 0, or -EINVAL if the counter does not advance.
 */
int rankscope_reporter_clock(uint64_t (*read_counter)(void), uint64_t frequency_hz);

/* For MsprofRegisterProfileCallback(slot, function, sizeof(function)). */
struct rankscope_reporter_slot {
    int32_t slot;
    void *function;
};

/* The table ends with a row whose function is NULL. */
const struct rankscope_reporter_slot *rankscope_reporter_slots(void);

/* The operations of the legacy callback, and what `data` points to. */
enum rankscope_reporter_operation {
    RANKSCOPE_REPORTER_REPORT, /* struct rankscope_reporter_data */
    RANKSCOPE_REPORTER_INIT,
    RANKSCOPE_REPORTER_UNINIT,
    RANKSCOPE_REPORTER_MAX_LENGTH, /* a uint32_t that receives the largest `length` allowed */
    RANKSCOPE_REPORTER_HASH,       /* struct rankscope_reporter_hash */
    RANKSCOPE_REPORTER_API,        /* these four: one aging record */
    RANKSCOPE_REPORTER_EVENT,
    RANKSCOPE_REPORTER_COMPACT,
    RANKSCOPE_REPORTER_ADDITIONAL,
};

struct rankscope_reporter_data {
    char tag[64]; /* named as a capture's file is, such as "unaging.compact.task_track" */
    int32_t device_id;
    size_t length;
    const void *data; /* whole records, or any piece of a dictionary */
};

struct rankscope_reporter_hash {
    int32_t device_id;
    size_t length;
    const void *text;
    uint64_t id; /* the result */
};

/* The legacy callback, MsprofReporterCallback. All modules are treated alike. */
int32_t rankscope_reporter_callback(uint32_t module, uint32_t operation, void *data,
                                    uint32_t length);

#ifdef __cplusplus
}
#endif

#endif
