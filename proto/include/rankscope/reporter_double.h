/*
 * librankscope-reporter-double.so: a stand-in for libprofapi.so in tests of code that reports to
 * the Ascend profiler. It exports the vendor's entry points and records what they are given.
 * It needs neither the agent nor a monitor. Any thread may call any function.
 */
#ifndef RANKSCOPE_REPORTER_DOUBLE_H
#define RANKSCOPE_REPORTER_DOUBLE_H

#include <rankscope/reporter.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * `report` is called for each report as the legacy callback would be, and its result is returned to
 * the reporting code. A record comes as operation 5 to 8 of module 0. Setting `report` also zeroes
 * the count of hashes. For all three setters, NULL restores the default.
 */
void rankscope_double_set_report(int32_t (*report)(uint32_t module, uint32_t operation, void *data,
                                                   uint32_t length));
void rankscope_double_set_hash(uint64_t (*hash)(const char *text, size_t length));
/* What MsprofSysCycleTime reads; by default CLOCK_MONOTONIC_RAW. */
void rankscope_double_set_clock(uint64_t (*read_counter)(void));

/* How many times a text was hashed. A repeated text counts each time. */
size_t rankscope_double_hash_count(void);
/* These two return NULL for what is unknown. Their texts are valid until the next reset. */
const char *rankscope_double_hashed_text(uint64_t id);
const char *rankscope_double_type_name(uint16_t level, uint32_t type);

struct rankscope_double_report {
    uint32_t module, operation; /* enum rankscope_reporter_operation */
    uint32_t aging;
    char tag[64]; /* of a legacy report */
    size_t length;
    const void *data; /* a copy of the record, or of a legacy report's bytes */
};

size_t rankscope_double_report_count(void);
/* In order of arrival, and valid until the next reset. NULL past the last. */
const struct rankscope_double_report *rankscope_double_report(size_t index);
/* Reports and texts that were passed on but not recorded, because 256 MiB were in use. */
size_t rankscope_double_unrecorded(void);

/* Forgets everything: records, names, functions, slots, handlers, devices and the last command. */
void rankscope_double_reset(void);

/* For code without the vendor's headers, with which these declarations would clash. */
#ifdef RANKSCOPE_DECLARE_MSPROF
int32_t MsprofReportApi(uint32_t aging, const void *record);
int32_t MsprofReportEvent(uint32_t aging, const void *record);
int32_t MsprofReportCompactInfo(uint32_t aging, const void *record, uint32_t length);
int32_t MsprofReportAdditionalInfo(uint32_t aging, const void *record, uint32_t length);
int32_t MsprofReportData(uint32_t module, uint32_t operation, void *data, uint32_t length);
int32_t MsprofRegTypeInfo(uint16_t level, uint32_t type, const char *name);
uint64_t MsprofGetHashId(const char *text, size_t length);
uint64_t MsprofStr2Id(const char *text, size_t length);
uint64_t MsprofSysCycleTime(void);
/* A handler gets MsprofReportData as kind 2, then the last command and each later one as kind 1. */
int32_t MsprofRegisterCallback(uint32_t module,
                               int32_t (*handler)(uint32_t kind, void *data, uint32_t length));
int32_t profSetProfCommand(void *command, uint32_t length);
/* A registered function gets each report too. The device slot is first told of open devices. */
int32_t MsprofRegisterProfileCallback(int32_t slot, void *function, uint32_t length);
int32_t MsprofNotifySetDevice(uint32_t chip_id, uint32_t device_id, bool is_open);
#endif

#ifdef __cplusplus
}
#endif

#endif
