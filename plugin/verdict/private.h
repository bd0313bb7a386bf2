/* The stages of a verdict, in call order. When out of memory they set `is_out_of_memory`. */
#pragma once

#include "plugin/verdict/model/thresholds.h"
#include "plugin/verdict/verdict.h"
#include "proto/util/text.h"

#define ADVICE_FOR_ABSENT_RANKS                                                                    \
    "trace the job's other nodes too, and give `rankscope why` all the files"

/* verdict.c: puts the findings in order. */
void verdict_sort(struct verdict *verdict);

/* jobs.c: sorts the ranks into jobs. */
/* A process that was renamed when its script set MASTER_ADDR is no job under its earlier name. */
void jobs_drop_earlier_names(struct verdict *verdict);
void jobs_gather(struct verdict *verdict);
void job_free(struct judged_job *job);

/* steps.c: matches the ranks' steps by number, and sets aside those that must not be judged. */
void steps_match(struct verdict *verdict, struct judged_job *job, bool is_cut);
/* The mean over its ranks. */
double step_wall_ns(const struct judged_job *job, size_t step);
/* How long its collectives took for whichever rank came last to each. */
double step_transfer_ns(const struct judged_job *job, size_t step);
/* The longest range that this row has and most steps do not, or NULL; and the time in it. */
const struct contribution *row_pause(const struct rank_steps *rank, const struct step_row *row);
double row_pause_ns(const struct rank_steps *rank, const struct step_row *row);

/* holes.c: the time between a rank's records. The note returns whether there is any. */
bool step_touches_hole(const struct judged_job *job, size_t step);
bool holes_note(struct verdict *verdict, const struct judged_job *job);

/* baseline.c: what each rank's step would be without its faults. */
struct baseline {
    double (*shares)[SHARE_COUNT]; /* by rank */
    double *arrival_ns;            /* by rank */
    double critical_ns;            /* how long the busiest rank would be busy */
    double wall_ns;                /* how long the step would be */
    double transfer_ns;            /* see step_transfer_ns() */
    double noise_ns;               /* how much one step differs from the next */
};

bool baseline_find(struct baseline *baseline, const struct judged_job *job);
double baseline_busy_ns(const struct baseline *baseline, size_t rank);
void baseline_free(struct baseline *baseline);

/* attribution.c: divides what the job lost in each step among ranks and shares. */
#define NO_RANK UINT32_MAX

struct lost_time {
    uint32_t step, rank; /* indexes */
    enum share share;
    float ns;
};

struct attribution {
    const struct judged_job *job;
    struct baseline baseline;
    struct buffer lost_times; /* of struct lost_time, in order of steps */
    float *gains_ns;          /* by step: how much quicker than its baseline the job was */
    uint32_t *last_ranks;     /* by step: the one that the others waited for */
};

bool attribution_make(struct attribution *losses, const struct judged_job *job);
void attribution_free(struct attribution *losses);

/* slowdowns.c: finds the stretches of steps whose lost time amounts to a finding. */
struct slowdown {
    enum cause cause;
    enum share share;               /* the costliest of the cause's */
    uint32_t rank;                  /* an index */
    bool *is_hit;                   /* by rank, if it is a finding for several */
    size_t first, last, step_count; /* its steps, and how many of them were judged */
    size_t hit_count;               /* those of them that lost time */
    double cost_ns, wall_ns;
    bool is_stall; /* one step has most of its cost */
};

void slowdowns_find(struct verdict *verdict, const struct judged_job *job);
/* A rank's mean share beyond its baseline, in the slowdown's steps. */
double slowdown_excess_ns(const struct attribution *losses, const struct slowdown *slowdown,
                          size_t rank, enum share share);

/* jitter.c. `values` has room for one a step, and for one a rank. */
bool share_follows_cpu_speed(enum share share);
/* How much one step differs from another. */
double jitter_of_steps(const struct judged_job *job, double *values);
/* By what share a rank's time on the CPU must grow to stand out in this job. */
double jitter_bar(const struct judged_job *job, double *values);
bool jitter_is_exceeded(const struct judged_job *job, const struct slowdown *slowdown, double bar,
                        double *values);

/* explain.c: makes a finding of a slowdown. */
void slowdown_explain(struct verdict *verdict, const struct attribution *losses,
                      const struct slowdown *slowdown);

/* hang.c: finds a hang or a death, or that the job is overdue. */
void hang_find(struct verdict *verdict, struct judged_job *job);

/* source.c: follows a rank's lost time to the process or thread behind it. */
struct inquiry {
    const struct rank_steps *rank;
    const struct step_row *const *rows, *const *other_rows; /* in the slowdown, and outside it */
    size_t row_count, other_count;
    enum share share;
    double excess_ns; /* of that share, in a mean row */
    int64_t after_ns; /* ranges and wakers that were last seen by then are ignored */
};

/* May correct the finding's cause. Sets its culprit, and adds clauses to `evidence`. */
bool source_find(const struct inquiry *inquiry, struct finding *finding, FILE *evidence);
/* Adds where the thread stands in its code, if the trace has stacks. */
void source_print_stack(const struct contributor *thread, FILE *evidence);
error_text text_of_contributor(const struct rank_steps *rank,
                               const struct contributor *contributor);
void finding_blame(struct finding *finding, const struct contributor *culprit);

/* causes.c */
struct share_words {
    enum cause cause;
    const char *verb, *rest; /* around a time: "waited", "for a CPU" */
};

extern const struct share_words share_words[SHARE_COUNT];
extern const char *const cause_advice[CAUSE_COUNT];

/* text.c. The verdict owns each text, which is "" when out of memory. */
struct verdict_text {
    struct verdict *verdict;
    FILE *out;
    char *data;
    size_t size;
};

bool verdict_text_open(struct verdict_text *text, struct verdict *verdict);
const char *verdict_text_close(struct verdict_text *text);
const char *verdict_printf(struct verdict *verdict, const char *format, ...) PRINTF_LIKE(2, 3);
void verdict_add_note(struct verdict *verdict, const struct judged_job *job, const char *text);
#define verdict_note(verdict, job, ...)                                                            \
    verdict_add_note(verdict, job, verdict_printf(verdict, __VA_ARGS__))
/* Takes the finding's list of ranks. Without advice, it gets its cause's. */
void verdict_add(struct verdict *verdict, struct finding *finding);
void finding_free(struct finding *finding);
void verdict_append(struct verdict *verdict, struct buffer *buffer, const void *item, size_t size);
/* "0-3, 8", from sorted uint32_t, cut short with "..." if it is long. */
error_text text_of_ranks(const struct buffer *ranks);

bool step_has_device(const struct judged_job *job, size_t step);
/* `values` has room for one a step. */
void device_steps_set_aside(struct verdict *verdict, struct judged_job *job, double *values);
bool unlike_steps_are_slower(const struct judged_job *job);
bool is_only_the_queue(const struct judged_job *job, const struct slowdown *slowdown);

/* The lower one, of an even number. Sorts the values. */
double median_of(double *values, size_t count);

/* Steps in a damaged or forged trace may overlap, and add up to more than a time can hold. */
static inline int64_t whole_ns(double ns)
{
    if (ns >= (double)MAX_TIME_NS)
        return MAX_TIME_NS;
    return ns > -(double)MAX_TIME_NS ? (int64_t)ns : 0;
}

#define TIME(ns) text_of_duration(whole_ns((double)(ns))).text

/* The thread could have run. */
static inline double row_cpu_wait_ns(const struct step_row *row)
{
    return row->shares[SHARE_FOREIGN_CPU] + row->shares[SHARE_OWN_CPU] +
           row->shares[SHARE_JOB_CPU] + row->shares[SHARE_THROTTLED];
}

static inline double row_busy_ns(const struct step_row *row)
{
    return (double)row->wall_ns - row->shares[SHARE_PEERS];
}
