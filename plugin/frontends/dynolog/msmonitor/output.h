/* The files of msMonitor's `npu-monitor`: its kinds, its filter, its names and its two formats. */
#pragma once

#include "proto/record/activity.h"

#include <limits.h>
#include <stdio.h>

#define MSMONITOR_MAX_WORDS 64

enum msmonitor_kind {
    MSMONITOR_MARKER,
    MSMONITOR_KERNEL,
    MSMONITOR_COMMUNICATION,
    MSMONITOR_API,
    MSMONITOR_ACL_API,
    MSMONITOR_NODE_API,
    MSMONITOR_RUNTIME_API,
    MSMONITOR_KIND_COUNT,
};

extern const struct msmonitor_kind_row {
    const char *name;
    uint32_t kind;     /* the kind of rankscope's record */
    const char *layer; /* the layer that an API record must have; NULL for any */
} msmonitor_kinds[MSMONITOR_KIND_COUNT];

/* Which records are written. It may change during a recording, and is sent to the file writer, so
 * it has no pointers. `words` is --filter: a record's name must contain a word of its kind. */
struct msmonitor_rule {
    uint32_t kinds;      /* a bit for each msmonitor_kind */
    uint32_t interval_s; /* the longest that a record waits for the database's commit */
    uint32_t word_count;
    struct msmonitor_word {
        uint32_t kind;
        char text[256];
    } words[MSMONITOR_MAX_WORDS];
};

struct msmonitor_output {
    bool is_database;
    uint32_t lines_per_file, kept_files; /* for JSONL; a `kept_files` of 0 keeps them all */
    struct msmonitor_rule rule;
};

/* The KIND_BIT()s of the records that the rule can match. */
uint32_t msmonitor_rule_record_kinds(const struct msmonitor_rule *rule);
/* Returns a bit for each msmonitor_kind under which the rule wants this record; 0 if unwanted. */
uint32_t msmonitor_rule_match(const struct msmonitor_rule *rule, const activity_t *activity);

struct msmonitor_name {
    char text[NAME_MAX + 1];
};

/* PREFIX_pid_time_rank.EXTENSION, in local time to the millisecond. */
struct msmonitor_name msmonitor_name(const char *prefix, pid_t pid, int64_t unix_ms, uint32_t rank,
                                     const char *extension);
/* The bit of the record's device in a `devices` mask; 0 for a record of the host. */
uint64_t msmonitor_device_bit(const activity_t *activity);

/* Each writes one line. Check ferror(out) for errors. */
void msmonitor_jsonl_record(FILE *out, enum msmonitor_kind kind, const activity_t *activity);
void msmonitor_jsonl_gap(FILE *out, const activity_t *gap);
void msmonitor_jsonl_note(FILE *out, const char *text);
void msmonitor_jsonl_devices(FILE *out, uint32_t rank, uint64_t devices);

struct msmonitor_db;

/*
 * `path` is an empty file. Each call returns 0 or a negative errno; after a failure only
 * msmonitor_db_free() may follow, and the file holds what was last committed.
 */
int msmonitor_db_open(struct msmonitor_db **db, const char *path, const char *host, uint32_t rank,
                      pid_t pid);
/* `activity` must be a Gap, or of a kind that a rule can match. */
int msmonitor_db_record(struct msmonitor_db *db, const activity_t *activity);
int msmonitor_db_note(struct msmonitor_db *db, const char *text);
/* Afterwards the file is a whole database, as if the session had ended now. */
int msmonitor_db_commit(struct msmonitor_db *db, uint64_t devices);
void msmonitor_db_free(struct msmonitor_db *db);
