/* Divides the training thread's time in each step into parts that sum exactly to its length. */
#pragma once

#include "plugin/analysis/phases.h"
#include "proto/util/buffer.h"

enum ledger_part {
    PART_RUNNING,
    PART_RUN_QUEUE,
    PART_THROTTLED,
    PART_IRQ,
    PART_PAGE_FAULT,
    PART_SWAP,
    PART_RECLAIM,
    PART_COMPACTION,
    PART_IO_WAIT,
    PART_GC,
    PART_DATA_WAIT,
    PART_PEER_WAIT,
    PART_LOCK_WAIT,
    PART_STOPPED,
    PART_SLEEP,
    PART_UNKNOWN,
    PART_COUNT,
};

extern const char *const ledger_part_names[PART_COUNT];

struct ledger_step {
    uint64_t number;
    uint32_t tid;
    int64_t start_ns, end_ns;
    int64_t parts[PART_COUNT];
    double phases_ns[PHASE_COUNT]; /* the same time, divided in another way */
    uint64_t lead_ns;     /* from each decision to preempt the thread until the switch, summed */
    bool has_gap;         /* records of some source were lost during it */
    bool is_contradicted; /* its records add up to more than its length, so all of it is unknown */
};

/* The ledger of one trainer. Set the first two members, and zero the rest. */
struct ledger {
    void (*on_step)(void *context, const struct ledger_step *step);
    void *context;

    struct ledger_step step;
    bool in_step;
    int64_t now_ns;             /* all time before this has been divided into parts */
    int64_t scheduler_since_ns; /* the trace has the scheduler's events from here on */
    int64_t lost_until_ns;      /* scheduler events may be missing from now_ns until here */
    int64_t gap_end_ns;         /* where the latest loss of any source ends */
    int64_t stall_end_ns;       /* where the training thread's latest memory stall ends */
    struct buffer own_spans;    /* the training thread's spans that reach past now_ns */
    struct buffer other_spans;  /* other threads' spans, in case one becomes the training thread */
    size_t other_limit;         /* other_spans is pruned of ended spans at this count */
    struct phase_line phases;
    uint32_t prefetch_tid; /* the other thread that last waited for a loader */
    /* While the training thread waits for a thread that launches its work, that one counts. */
    uint32_t launcher_tid;
    int64_t launcher_until_ns, backward_until_ns;
};

/* Takes the records in order of start time. Fails only when out of memory. */
int ledger_add(struct ledger *ledger, const struct rankscope_trainer *trainer,
               const activity_t *activity);
/* Calls on_step if the current step has ended by `ns`. No later record may start before `ns`. */
void ledger_finish_step(struct ledger *ledger, int64_t ns);
/* Brings the current step's parts up to `ns`. No later record may start before `ns`. */
void ledger_advance(struct ledger *ledger, int64_t ns);
/* The part of the innermost range at the last record, or PART_RUNNING outside all ranges. */
enum ledger_part ledger_range(const struct ledger *ledger);
/* The thread's phase at `ns`. All time outside the passes and the waits is PHASE_OTHER.
 * `is_waiting` says that it sleeps, and not for a time of its own choice. */
enum phase ledger_phase_at(const struct ledger *ledger, int64_t ns, bool is_waiting);
/* The copy calls on_step with `context`. Free it even if memory runs out, which gives false. */
bool ledger_copy(struct ledger *copy, const struct ledger *ledger, void *context);
/* The same for that record, a sleep, if the range explains it. */
enum ledger_part ledger_range_of_sleep(const struct ledger *ledger, const activity_t *record);
/* Whether the record's thread is, at its start, the one whose time is being divided. */
bool ledger_follows(const struct ledger *ledger, const activity_t *record);
void ledger_free(struct ledger *ledger);

/* The three phases of an OffCpu record or of a Sum of them, which add up to its time. */
struct off_cpu_phases {
    int64_t blocked_ns, throttled_ns, run_delay_ns;
};

struct off_cpu_phases off_cpu_phases_of(const activity_t *activity);
