/* What the database says of a job as a whole: a line for each rank, and one for each step. */
#pragma once

#include "ipc/transport/sp.h"
#include "plugin/clickhouse/http.h"
#include "plugin/clickhouse/rows.h"

#include <limits.h>

struct summary_rank {
    struct entry entry; /* by rank */
    uint32_t rank, pid, attempt, world_size;
    char host[HOST_NAME_MAX + 1];
    int64_t seen_ns; /* the start of its latest row of either table, on its own host's clock */

    bool has_steps;
    uint64_t last_step;
    int64_t first_start_ns, last_start_ns;
    double skew_ns;           /* of its clock, from that of the rank that gives the window */
    double peak_ns, rise_ns;  /* how much busier than usual it was in one step, and of late */
    double lead_ns, stall_ns; /* over the mean rank, in the steps in which it had the most */
    double last_lead;         /* one more than the number of the last such step, or 0 */

    /* Its standstill, if no step has overtaken that. */
    char state[32]; /* "" if it has none */
    uint64_t still_step, progress;
    int64_t still_ns;

    bool is_stale;                 /* its rows end well before the others' */
    bool is_chosen, is_outlier;    /* to be read; and that for standing out most in single steps */
    struct rank_steps *rank_steps; /* what has been read of it */
    struct rank_steps *mean;       /* its mean row, in a large job */
};

static inline bool rank_is_compared(const struct summary_rank *rank)
{
    return rank->has_steps && !rank->is_stale;
}

static inline bool rank_has_data(const struct summary_rank *rank)
{
    return !rank->is_stale || *rank->state;
}

static inline bool rank_has_ended(const struct summary_rank *rank)
{
    return !strcmp(rank->state, "exited") || !strcmp(rank->state, "died");
}

struct summary_step {
    struct entry entry; /* by number */
    uint64_t number;
    uint64_t rows, incomplete; /* the latter lack kernel events or have lost records */
    uint64_t rank_sum;         /* a checksum of whose rows they are */
    struct step_extreme {
        double mean_ns, most_ns;
        uint32_t rank; /* that had the most */
    } busy, stall;
    double read_busy_ns; /* the most among the ranks that were read */
    bool is_left_out;
};

/* Two processes that made steps as one rank at the same time. */
struct rank_clash {
    uint32_t rank;
    char hosts[2][HOST_NAME_MAX + 1];
};

/* Set the first four; the rest starts as zeros. */
struct job_summary {
    struct clickhouse *server;
    const char *job;
    int64_t last_ns; /* 0: the last thousand steps */
    int64_t flush_ns;

    char latest_part[MAX_JOB_BYTES + 1]; /* of a Slurm job; `job` then points here */
    uint64_t part_count;
    struct buffer where; /* SQL for the latest run's name, user and size; empty if it has no rows */
    uint32_t world_size;
    int64_t latest_ns;
    struct table ranks, steps;
    struct buffer clashes; /* of struct rank_clash */
    /* The window. Its time is only a bound that spares reading, as the hosts' clocks differ. */
    bool has_steps;
    uint64_t first_step, last_step;
    int64_t from_ns;
    struct buffer lap; /* SQL that keeps out earlier steps of the same numbers */
    /* The baseline: some of the steps before the window. */
    struct buffer older_steps;  /* of uint64_t */
    int64_t older_ns, first_ns; /* when they and the window begin, on the reference's clock */
};

static inline struct summary_rank *job_summary_rank(const struct job_summary *summary,
                                                    uint32_t rank)
{
    return table_find(&summary->ranks, &rank, sizeof(rank));
}

int job_summary_take(struct job_summary *summary, error_text *error);
/* Also frees the steps that its ranks still have. */
void job_summary_free(struct job_summary *summary);

/* Reads one row of a reply. A failure shows in the codec. */
typedef void (*summary_row_fn)(struct job_summary *summary, struct codec *in, void *context);
/* Frees the SQL, for which `ok` says whether there was memory. */
int job_summary_ask(struct job_summary *summary, struct buffer *sql, bool ok, summary_row_fn on_row,
                    void *context, error_text *error);
