/* Which rank held a job up, and why. docs/verdict.md has the method. */
#pragma once

#include "plugin/analysis/catalog.h"
#include "plugin/verdict/steps/rank_steps.h"

#include <rankscope/tool.h>
#include <stdio.h>

/* So long a trace with stacks gives each thread a sample or two. */
#define STACKS_MOMENT_NS (250 * MS_NS)

/* A save or an evaluation that keeps a rank waiting for so long is a hang. */
#define PAUSE_HANG_NS (600 * SECOND_NS)

/* From the best to the worst. */
enum outcome {
    OUTCOME_HEALTHY,
    OUTCOME_INSUFFICIENT,
    OUTCOME_SLOW,
    OUTCOME_HUNG,
    OUTCOME_FAILED
};

enum cause {
    CAUSE_UNKNOWN,
    CAUSE_CPU_CONTENTION,
    CAUSE_CPU_THROTTLED,
    CAUSE_IRQ,
    CAUSE_PAGE_FAULTS,
    CAUSE_SWAP,
    CAUSE_RECLAIM,
    CAUSE_COMPACTION,
    CAUSE_IO_WAIT,
    CAUSE_GC,
    CAUSE_GIL,
    CAUSE_DATALOADER,
    CAUSE_MORE_WORK,
    CAUSE_SLOW_DEVICE,
    CAUSE_SLOW_COMMUNICATION,
    CAUSE_STOPPED,
    CAUSE_BLOCKED,
    CAUSE_DIED,
    CAUSE_STAGE_IMBALANCE,
    CAUSE_LOAD_IMBALANCE,
    CAUSE_COLLECTIVE_MISMATCH,
    CAUSE_DEADLOCK,
    CAUSE_PROFILER,
    CAUSE_NON_FINITE,
    CAUSE_COMPILATION,
    CAUSE_COUNT,
};

struct cause_row {
    const char *name, *advice;
};

extern const struct cause_row cause_table[CAUSE_COUNT];
extern const char *const outcome_names[];

enum step_use {
    STEP_JUDGED,
    STEP_WARM_UP,
    STEP_PAUSE,
    STEP_UNLIKE, /* it has device records and most do not, or the reverse */
    STEP_UNSOUND
};

#define NO_INDEX UINT32_MAX

/* Ranks that make the same operations, such as a pipeline's stage. */
struct role {
    struct buffer members; /* of uint32_t: indexes into the job's `stepping`, in order */
    uint32_t stage;        /* its depth in a pipeline, from 0 */
};

static inline size_t role_size(const struct role *role)
{
    return BUFFER_COUNT(&role->members, uint32_t);
}

/* One run of one user's job; see runs.h. */
struct judged_job {
    struct rank_steps **ranks; /* in order of rank; at least one, and one for each number */
    size_t rank_count;
    uint32_t world_size;        /* at least rank_count */
    uint32_t unread_count;      /* ranks that only a database compared; neither count has them */
    uint32_t attempt;           /* the highest of its ranks' */
    bool shares_name, is_mixed; /* see struct run */
    uint64_t lost;
    enum outcome outcome;
    bool is_overdue; /* its step in progress, which may yet end or become a hang */
    bool is_paused;  /* and that is because a rank is busy with something else */

    /* The steps that all ranks with any have finished. */
    struct rank_steps **stepping; /* those ranks */
    size_t stepping_count, step_count;
    struct step_row **rows; /* see job_row() */
    enum step_use *uses;    /* for each step */
    size_t judged_count;
    double normal_ns; /* the median step's length; 0 with no steps */

    /* The rest is 0 unless enough steps were judged. */
    struct role *roles; /* in order of stage */
    size_t role_count;
    uint32_t stage_count;
    uint32_t *rank_roles;    /* as `stepping`: indexes into `roles` */
    struct table waits;      /* of struct wait_edge, for a mean step */
    double ideal_ns;         /* the median step, with every finding put right */
    double detectable_share; /* of a step: the least rise in one rank's work that would be found */
};

static inline struct step_row *job_row(const struct judged_job *job, size_t rank, size_t step)
{
    return job->rows[step * job->stepping_count + rank];
}

/* NULL if it is not known. */
static inline const char *job_script(const struct judged_job *job)
{
    return rank_steps_fact(job->ranks[0], FACT_SCRIPT);
}

/* Where in the job's code. Each text may be NULL, and points into a rank's steps. */
struct place {
    const char *stack;
    const char *wait_kind, *wait_name, *mount;
    bool is_in_worker; /* or in any other thread than the training thread */
};

/* Its text is UTF-8, quotes users' names as they are, and is never NULL. */
struct finding {
    const struct judged_job *job;
    enum outcome outcome;
    enum cause cause;
    const struct rank_steps *rank; /* NULL if none is to blame */
    struct buffer ranks;           /* of uint32_t: all that the cause hits, that one among them */
    bool hits_every_rank;
    const char *group_name;    /* NULL unless a group or a link is the subject */
    struct buffer group_ranks; /* of uint32_t */
    int64_t start_ns, end_ns;  /* Unix time; 0 if unknown */
    bool may_be_remote_pause;  /* a hang in which all wait for absent ranks, which may be saving */
    int64_t cost_ns;
    int64_t gain_ns;       /* of a slowdown: from putting it right, and no other finding */
    uint64_t period_steps; /* 0 unless it comes back every so many */
    bool is_rising;
    uint32_t direct_waiters, indirect_waiters; /* ranks that wait for those of a slowdown */
    uint64_t first_step, last_step;
    size_t first_index, end_index; /* among the job's steps, whose numbers may repeat; or both 0 */
    uint32_t culprit_pid, culprit_tid; /* 0: none */
    char culprit_comm[COMM_BYTES];
    const struct rank_steps *culprit_rank; /* the job's rank that the culprit belongs to, or NULL */
    struct place place;
    const struct raised *exception; /* or NULL */
    bool is_outside_model;
    const char *headline, *who, *evidence, *ruled_out, *advice;
    const char *details; /* goes on from `evidence` with what only the job's readers may see */
};

/* It changes no outcome. */
struct hint {
    const struct judged_job *job;
    const char *kind, *summary, *advice;
    const char *stack;             /* or NULL */
    struct buffer ranks;           /* of uint32_t */
    int64_t gain_ns, step_gain_ns; /* over the window, and in each step; 0 if unknown */
    double share;                  /* of the time */
};

/* What is missing, or was left out. */
struct verdict_note {
    const struct judged_job *job; /* NULL: it is about the input */
    const char *text;
};

struct verdict {
    enum outcome outcome;
    struct buffer rank_list;    /* of struct rank_steps *, in order of job, attempt and rank */
    struct buffer jobs;         /* of struct judged_job * */
    struct buffer findings;     /* of struct finding: a hang or death, then the costliest first */
    struct buffer hints;        /* of struct hint */
    struct buffer notes;        /* of struct verdict_note */
    struct buffer texts;        /* of char *, which those three point to */
    uint32_t unread_count;      /* for its one job; see there */
    int64_t since_ns;           /* a slowdown that ended before this Unix time is not reported */
    const struct verdict *sums; /* optional: the whole job, after verdict_find_suspects() */
    bool has_unread_steps;      /* of some ranks, only the final state was read */
    bool is_out_of_memory;
};

/* `workers` is as for an analysis. Only the listener's progress is called, and it may be NULL. Free
 * the verdict even on failure. */
int verdict_read(struct verdict *verdict, const char *const *paths, size_t path_count,
                 unsigned workers, const struct analysis_listener *listener, error_text *error);
/* Puts `rank_list` in order, and joins the entries of each trainer into one. */
void verdict_join_ranks(struct verdict *verdict);
/* Adds a note about the input, unless it is there already. */
void verdict_note_input(struct verdict *verdict, const char *text);
/* For a verdict that has only its `rank_list` so far. */
int verdict_judge(struct verdict *verdict, bool is_cut, error_text *error);
/*
 * For a job that is too large to read whole. `sums` has only its `rank_list`, with one mean row of
 * one step number for each rank. Appends the uint32_t numbers of the ranks that are worth reading,
 * some perhaps twice. `sums` can then be given to the verdict on those.
 */
int verdict_find_suspects(struct verdict *sums, struct buffer *ranks, error_text *error);
void verdict_free(struct verdict *verdict);

/* For `analyze`. */
extern const struct rankscope_tool phases_tool;

/* For a person, safe for a terminal. A line has no newline. */
typedef void (*verdict_line_fn)(void *context, const char *line);
void verdict_each_line(const struct verdict *verdict, verdict_line_fn on_line, void *context);
void verdict_print(const struct verdict *verdict, FILE *out);
/* One object on one line. */
void verdict_print_json(const struct verdict *verdict, bool with_steps, FILE *out);
