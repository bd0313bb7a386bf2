/* The builder's state, which rank_steps.c shares with the other files of this folder. */
#pragma once

#include "plugin/verdict/steps/rank_steps.h"

/* Of the step in hand: what the ledger's parts do not tell. */
struct step_extras {
    int64_t paging_ns;          /* waiting for a disk inside faults */
    int64_t uninterruptible_ns; /* outside ranges, like the next two */
    int64_t api_sleep_ns, api_lock_ns;
    int64_t timeouts_ns[PART_COUNT]; /* futex waits that nobody ended, by the part that has them */
    int64_t arrival_ns;
    int64_t hole_ns, progress_ns;
    float effort_ns;
    uint64_t resident_bytes;
    uint32_t calls;
    bool is_unsound;
};

/* What the device did in a step. */
struct device_work {
    int64_t kernels_ns, transfers_ns;
    int64_t untimed_ns;      /* in spans that hold both */
    int64_t extrapolated_ns; /* the waits in those, as far as the timed ones tell */
    uint32_t kernels;
};

/* What the training thread did meanwhile, in the host's step. */
struct device_overlap {
    int64_t hidden_ns[PART_COUNT];  /* of the ledger's parts: while the device was busy */
    int64_t doubted_ns[PART_COUNT]; /* of those: while it only seemed to be */
    int64_t debts_ns[PART_COUNT];   /* hidden stalls that the thread has not made up for */
    int64_t taken_ns[PART_COUNT];   /* the parts when the device last turned busy or idle */
};

struct device_view {
    struct device_work work;
    struct device_overlap overlap;
    bool is_busy;
    bool has_untimed_waits; /* in the span that keeps it busy */
    int64_t now_ns, kernels_until_ns, transfers_until_ns;
    int64_t next_from_ns, next_until_ns; /* a span's work that begins after an idle time */
    int64_t doubt_until_ns; /* until the host has queued all of the span, it only seems busy */
    double waits_like_this; /* how many untimed waits the one in progress stands for */
    int64_t waits_until_ns; /* the training thread sleeps, or blocks in a call */
    unsigned steps_outlasted;
};

/* Timing events that are this close mark one instant. */
#define SAME_INSTANT_NS (50 * US_NS)

struct open_stream_span {
    struct running_kernel kernel;
    bool is_wait;
};

struct stream_view {
    enum {
        STREAM_IS_UNKNOWN,
        STREAM_IS_TIMED,
        STREAM_IS_UNWATCHED,
    } state;
    struct buffer pending; /* for the last rows, whose steps the device has not ended */
    int64_t step_start_ns; /* on the device, of the oldest of those, or else of the step in hand */
    int64_t end_ns, queued_until_ns;       /* of the latest span, and when the host had queued it */
    int64_t wait_end_ns, waited_before_ns; /* of the latest wait; the latter in its step */
    struct {
        char name[16];
        int64_t ns;
    } phases[4]; /* the device's time in each, in its step */
    struct open_stream_span open;
    bool is_in_unwatched_span, is_partly_unwatched;
    bool has_kernels;     /* kernel records take the place of the spans of work */
    bool has_collectives; /* timed ones, which take the place of all others in segments */
};

/* live_builder_copy() copies it, so a member that owns or points to memory needs a line there. */
struct rank_steps_builder {
    struct rank_steps *rank;
    struct buffer holes; /* borrowed */
    struct ledger ledger;
    struct step_extras seen;
    struct device_view device;
    struct stream_view stream;
    struct call_cursor calls;
    struct buffer channels, open_operations; /* of the step in hand; see segments.c */
    struct hole profiled;                    /* when a profiler last ran */
    size_t first_contribution;
    struct contributor *recent[256]; /* threads, by the last bits of their ids */
    bool in_tail;                    /* the ledger's step is none, but the time after one */
    bool is_out_of_memory;
    enum {
        NO_STEPS,
        DEVICE_STEPS,
        HOST_STEPS
    } steps;
    uint32_t stepping_device;
    int64_t api_until_ns, fault_until_ns, unsound_until_ns;
    int64_t starved_from_ns, starved_ns; /* how long its workers were kept from a CPU since then */

    /* For live_builder.c. */
    int64_t horizon_ns; /* each span that starts before this has been seen, at least as open */
    bool has_unfinished_step; /* that will never end */
    size_t needed_sites;      /* when the others were last dropped */
};

/* Gives the record only to the ledger. rank_steps_builder_add() begins with it. */
int rank_steps_builder_add_time(struct rank_steps_builder *builder,
                                const struct rankscope_trainer *trainer, const activity_t *record);

void contributions_add_off_cpu(struct rank_steps_builder *builder, const activity_t *record);
void contributions_add_stall(struct rank_steps_builder *builder, const activity_t *record);
void contributions_add_launching(struct rank_steps_builder *builder, enum share share, int64_t ns);
/* Repeats each phase of the step in hand as an empty range in DOMAIN_STREAM. */
void contributions_add_device_phases(struct rank_steps_builder *builder);
void contributions_add_range(struct rank_steps_builder *builder, const activity_t *record);
void contributions_add_phases(struct rank_steps_builder *builder, const struct ledger_step *step);
void contributions_add(struct rank_steps_builder *builder, struct contributor *who, unsigned type,
                       int64_t ns);
struct contributor *contributions_own_thread(struct rank_steps_builder *builder,
                                             const activity_t *record);
/* Replaces `*place` with a copy, unless `text` is empty. */
void contributions_keep_text(struct rank_steps_builder *builder, char **place, const char *text);
/* Gives the row the contributions that are worth keeping. */
void contributions_close(struct rank_steps_builder *builder, struct step_row *row);

void samples_add(struct rank_steps_builder *builder, const activity_t *record);
void failures_add_exception(struct rank_steps_builder *builder, const activity_t *record);
void failures_add_loss(struct rank_steps *rank, const activity_t *marker);

/* Gives the row its contributions, its shares and its segments. It must have its parts. */
void shares_close(struct rank_steps_builder *builder, const struct ledger_step *step,
                  struct step_row *row);
void shares_add_device_work(struct step_row *row, const struct device_work *work);

/* Ends the operations that end by `ns`. Comes before anything else sees a record that starts then.
 */
void segments_reach(struct rank_steps_builder *builder, int64_t ns);
/* `skipped` operations came since the communicator's last record, and have none. */
void segments_add(struct rank_steps_builder *builder, const activity_t *record,
                  const struct communicator *communicator, uint64_t skipped);
void segments_discard(struct rank_steps_builder *builder);
/* Gives another end to the open operation that started when `record` did, if this step has one. */
void segments_move_end(struct rank_steps_builder *builder, const activity_t *record,
                       int64_t end_ns);
/* For a builder whose rank is a copy of that of `from`. False when out of memory. */
bool segments_copy(struct rank_steps_builder *builder, const struct rank_steps_builder *from);
/* Gives the row its segments. Its shares must have the device's time, and no later correction. */
void segments_close(struct rank_steps_builder *builder, struct step_row *row);

/* How long the rank has waited for its peers in this step, up to `ns`, on its host or its device.
 */
int64_t device_waited_ns(struct rank_steps_builder *builder, int64_t ns);
/* Comes before the ledger sees a record that starts at `ns`. */
void device_reach(struct rank_steps_builder *builder, int64_t ns);
/* A kernel, another task, or a collective on the device. */
void device_add(struct rank_steps_builder *builder, const activity_t *record);
/* A call or a sleep of the training thread. */
void device_add_wait(struct rank_steps_builder *builder, const activity_t *record);
/* Spans of a stream. The host had queued all of the work by `queued_ns`. */
void device_add_timed_work(struct rank_steps_builder *builder, const activity_t *span,
                           int64_t queued_ns, bool seems_busy_before);
void device_add_timed_wait(struct rank_steps_builder *builder, const activity_t *span);
void device_count_until(struct rank_steps_builder *builder, int64_t ns);
/* With timing events, the device ends a step later than the host. */
struct device_overlap device_end_overlap(struct rank_steps_builder *builder,
                                         const struct ledger_step *step);
struct device_work device_end_work(struct rank_steps_builder *builder, int64_t end_ns);

void stream_add_span(struct rank_steps_builder *builder, const activity_t *span);
void stream_add_collective(struct rank_steps_builder *builder, const activity_t *record);
/* The rank's last row has the host's shares. It gets the rest when the device has ended it. */
void stream_end_host_step(struct rank_steps_builder *builder, struct step_row *row,
                          const int64_t hidden_ns[PART_COUNT]);
size_t stream_pending_rows(const struct rank_steps_builder *builder);
/* The first of those, or NULL. */
struct step_row *stream_oldest_row(const struct rank_steps_builder *builder);
/* Drops those rows, and lets a device that stands still decide the final state. */
void stream_finish(struct rank_steps_builder *builder);
