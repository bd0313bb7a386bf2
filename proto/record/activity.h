/*
 * The Activity record's kinds and field tables. The store, the protobuf codec and the exporters all
 * walk the tables, so a new field is a struct member, a row in fields.h and a line in trace.proto.
 */
#pragma once

#include "proto/util/base.h"

#include <rankscope/activity.h>
#include <string.h>

typedef struct rankscope_activity activity_t;

#define KIND_COUNT (RANKSCOPE_FACT + 1)
#define KIND_BIT(kind) (1U << (kind))
#define ALL_KINDS (KIND_BIT(KIND_COUNT) - 2)
#define SCHEDULER_KINDS (KIND_BIT(RANKSCOPE_OFF_CPU) | KIND_BIT(RANKSCOPE_IRQ))
#define MEMORY_KINDS                                                                               \
    (KIND_BIT(RANKSCOPE_PAGE_FAULT) | KIND_BIT(RANKSCOPE_SWAP) | KIND_BIT(RANKSCOPE_COMPACTION) |  \
     KIND_BIT(RANKSCOPE_RECLAIM))

#define MAX_FIELDS 20
#define MAX_HOLDERS 64
#define MAX_GROUP_RANKS (1 << 20)
/* Times lie in [0, MAX_TIME_NS], the year 2116, so that sums of two cannot overflow. */
#define MAX_TIME_NS (INT64_MAX / 2)

#define COUNTER_IO_BYTES "io_bytes"
#define COUNTER_WORKER_CPU "worker_cpu_ns"
#define COUNTER_RESIDENT "resident_bytes"
#define COUNTER_TORN "torn_stacks"
/* How an Exception was seen: it ended its thread, clean-up code ran for it, or it was printed. */
#define EXCEPTION_UNCAUGHT "uncaught"
#define EXCEPTION_HANDLING "handling"
#define EXCEPTION_LOGGED "logged"
#define FACT_SCRIPT "script"
#define FACT_CPUS "cpus"
#define FACT_ONLY_CPU "only cpu" /* of a process that is bound to one of several */
#define FACT_THREADS "torch threads"
#define FACT_NO_STACKS "no stacks"
/* What a Sample's thread waited on. */
#define WAIT_SOCKET "socket"
#define WAIT_PIPE "pipe"
#define WAIT_FILE "file"
#define WAIT_LOCK "lock"
#define WAIT_TIMER "timer"
#define WAIT_OTHER "other"
#define DOMAIN_STEP "step"
#define DOMAIN_LOADER "dataloader"
#define DOMAIN_GC "gc"
#define DOMAIN_PHASE "phase"
#define DOMAIN_CHECKPOINT "checkpoint"
#define DOMAIN_PROFILER "profiler"
#define DOMAIN_COMPILE "compile"
/* Instants from the PyTorch hook. Those of the loss have a step's number as their id. */
#define DOMAIN_LOSS "loss"
#define LOSS_NON_FINITE "non-finite"
#define LOSS_DIVERGED "diverged"
#define LOSS_FINITE "finite"
#define DOMAIN_LOOP "loop"
#define LOOP_EXTRA_SYNC "extra sync"
#define LOOP_WORKERS_START "workers start"
#define LOOP_TRAINING_BEGINS "training begins"
/* The spans between a stream's timing events. Any name but these three is that of a phase. */
#define DOMAIN_STREAM "stream"
#define STREAM_OTHER "other"
#define STREAM_WAIT "wait"
#define STREAM_UNWATCHED "unwatched"
#define ASCEND_LAUNCH_THREAD "acl_thread"

/* Receives records inside the monitor. The record is borrowed. */
typedef void (*activity_sink)(void *context, const activity_t *activity);

enum field_type {
    FIELD_U32,
    FIELD_U64,
    FIELD_BOOL,
    FIELD_ENUM, /* a u32 with names */
    FIELD_TIME, /* on the record's clock; 0 is none */
    FIELD_PEER, /* a u32 that is absent, which is not the same as 0, unless `has_peer` is set */
    FIELD_TEXT,
    FIELD_HOLDERS,
    FIELD_RANKS,
};

struct field {
    const char *label;  /* in JSON */
    const char *member; /* in the struct and in trace.proto */
    size_t offset;
    enum field_type type;
    bool optional; /* exports leave it out when it is zero or empty */
    const char *(*name_of)(uint32_t value);
};

struct kind {
    const char *label;  /* in JSON and in --kinds */
    const char *member; /* in the Activity message */
    const struct field *fields;
    size_t field_count;
};

extern const struct kind activity_kinds[KIND_COUNT];

const char *kind_name(uint32_t kind);
/* 0 if no kind has this name. Case does not matter. */
uint32_t kind_by_name(const char *name);
const char *thread_state_name(uint32_t state);

/* Whether a thread with that kind of wait sleeps until another thread or process acts. */
static inline bool wait_is_for_another(const char *kind)
{
    return kind && *kind && strcmp(kind, WAIT_TIMER) != 0 && strcmp(kind, WAIT_FILE) != 0;
}

static inline bool field_is_list(const struct field *field)
{
    return field->type == FIELD_HOLDERS || field->type == FIELD_RANKS;
}

/* Reads a field that is neither a text nor a list. */
static inline uint64_t field_number(const activity_t *activity, const struct field *field)
{
    const void *at = (const char *)activity + field->offset;

    if (field->type == FIELD_U32 || field->type == FIELD_ENUM || field->type == FIELD_PEER)
        return *(const uint32_t *)at;
    return field->type == FIELD_BOOL ? *(const bool *)at : *(const uint64_t *)at;
}

static inline void field_set_number(activity_t *activity, const struct field *field, uint64_t value)
{
    void *at = (char *)activity + field->offset;

    if (field->type == FIELD_PEER)
        activity->has_peer = true;
    if (field->type == FIELD_U32 || field->type == FIELD_ENUM || field->type == FIELD_PEER)
        *(uint32_t *)at = (uint32_t)value;
    else if (field->type == FIELD_BOOL)
        *(bool *)at = value != 0;
    else
        *(uint64_t *)at = value;
}

/* The peer as one number, for storage that has no place for `has_peer`: 0, or 1 + its rank. */
static inline uint64_t activity_peer_code(const activity_t *activity)
{
    return activity->has_peer ? (uint64_t)activity->peer + 1 : 0;
}

static inline void activity_set_peer_code(activity_t *activity, uint64_t code)
{
    activity->has_peer = code != 0;
    activity->peer = code ? (uint32_t)(code - 1) : 0;
}

/* Reads a FIELD_TEXT field, with "" in place of NULL. */
static inline const char *field_text(const activity_t *activity, const struct field *field)
{
    const char *text = *(const char *const *)((const char *)activity + field->offset);

    return text ? text : "";
}

static inline void field_set_text(activity_t *activity, const struct field *field, const char *text)
{
    *(const char **)((char *)activity + field->offset) = text;
}

bool field_is_empty(const activity_t *activity, const struct field *field);

bool activity_is_step(const activity_t *activity);
/* The two kinds of record that timing events give: a span of a stream, and a collective. */
bool activity_is_stream_span(const activity_t *activity);
bool activity_is_timed_collective(const activity_t *activity);
/* PyTorch's threads that launch a device's work on behalf of the training thread. */
bool thread_launches_work(const char *comm);
/* The period of every thread's samples while a trace asks for stacks. It is not a round number, so
 * that they do not fall on one place in every step. */
#define TRACE_SAMPLE_PERIOD_NS (97 * MS_NS)

/* A sampler inside an agent gives no weight, and runs only during such a trace. */
static inline int64_t sample_weight_ns(const activity_t *sample)
{
    return sample->weight_ns ? (int64_t)MIN(sample->weight_ns, (uint64_t)YEAR_NS)
                             : TRACE_SAMPLE_PERIOD_NS;
}

/* A Group or a Fact, which holds until a later one has its name, and which every trace gets. */
bool activity_stays_valid(const activity_t *activity);
/* Steps, loader waits, garbage collections and collectives: the spans that no Sum may cross. */
bool activity_is_sum_boundary(const activity_t *activity);
activity_t activity_gap(const char *source, uint64_t lost, int64_t start_ns, int64_t end_ns);
/* Moves a record from the monotonic clock to Unix time, unless it is there already. */
void activity_to_unix_time(activity_t *activity, int64_t offset_ns);
