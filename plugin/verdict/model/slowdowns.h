/*
 * The search for a job's slowdowns. Detectors propose them, the replay gives each its cost, and
 * output/explain.c puts those that remain into words. Ranks are indexes into the job's `stepping`,
 * and a position is an index into its judged steps.
 */
#pragma once

#include "plugin/verdict/model/replay.h"
#include "plugin/verdict/model/series.h"
#include "plugin/verdict/private.h"

/* What a rank's step would be without its faults. */
struct baseline {
    double shares[SHARE_PEERS];
    bool is_launch_bound; /* its role's devices are often idle, as the hosts launch too slowly */
    double usual[SHARE_PEERS]; /* what they were before any change */
    double busy_ns;
    double launch_ns; /* that a step's launches take its host, however quick its device; or 0 */
    float most[SHARE_PEERS]; /* in any step */
    size_t usual_count;      /* the steps before its first change */
    uint32_t peer;           /* a typical other rank of its role, or NO_INDEX */
};

struct search {
    struct verdict *verdict;
    struct judged_job *job;
    bool is_whole_job;    /* what each of its ranks did is known */
    size_t *steps, count; /* the judged ones */
    size_t window_first;  /* earlier positions are only a baseline */
    double *walls_ns;     /* by position */
    double usual_ns;      /* the step before any change */
    double window_ns;

    struct wait_graph graph;
    struct replay replay;
    struct baseline *baselines;     /* by rank */
    struct row_of_rank *usual_rows; /* by rank */
    struct buffer slowdowns;        /* of struct slowdown */
    bool has_unwatched_devices;
    bool has_doubts; /* a rise in some rank's work was taken for noise */
    double *excess_ns, *values, *other_values,
        *scratch; /* each has room for the steps, or the ranks */
};

static inline struct step_row *search_row(const struct search *search, size_t rank, size_t at)
{
    return job_row(search->job, rank, search->steps[at]);
}

/* Of the first `count` of the values. */
static inline struct series search_series(const struct search *search, const double *values)
{
    return (struct series){values, search->count, search->scratch};
}

/* One share of a rank in every step. It is written to `values`. */
static inline struct series search_share_series(const struct search *search, size_t rank,
                                                enum share share, double *values)
{
    for (size_t i = 0; i < search->count; i++)
        values[i] = search_row(search, rank, i)->shares[share];
    return search_series(search, values);
}

/* Steps in which something took longer than its baseline, and their shape. */
struct stretch {
    size_t first, end;
    size_t onset;     /* before `first` for a steady rise, which begins too small to see */
    size_t hit_count; /* the steps that have most of the excess */
    double excess_ns, worst_ns;
    double wall_ns;  /* of its steps, less the healthy time between its episodes */
    double hit_ns;   /* the mean excess of a hit */
    uint64_t period; /* in steps, or 0 */
    bool is_rising;
};

static inline size_t stretch_length(const struct stretch *stretch)
{
    return stretch->end - stretch->first;
}

enum subject {
    SUBJECT_RANKS,  /* they lost time to one share */
    SUBJECT_LINKS,  /* their transfers took longer */
    SUBJECT_STAGE,  /* these ranks' role has more to do than the others */
    SUBJECT_LOAD,   /* these ranks get unequal work */
    SUBJECT_WORKER, /* this rank's loader would be too slow for steps of the usual length */
    SUBJECT_JOB,    /* all ranks waited longer, and no link in the data shows for what */
};

struct slowdown {
    enum cause cause;
    enum subject subject;
    enum share share;
    struct buffer members;  /* of uint32_t, in order: ranks, or links */
    struct buffer usual_ns; /* of double: each link's transfers in a usual step */
    size_t named_count;     /* of the links, which come slowest first */
    uint32_t worst;         /* of the members */
    const struct contributor *worker;
    double worker_ns; /* for which it was busy in a mean step */
    struct stretch stretch;
    float *excess_ns; /* by position in the stretch */
    /* Tells the search's replay what putting it right would change in that step. */
    void (*put_right)(const struct search *search, const struct slowdown *slow, size_t at);

    const struct slowdown *fault; /* of which it is a side effect, or NULL */
    bool is_echo;                 /* it is nothing but a wait for one */
    bool is_dropped;
    double cost_ns;          /* over its steps, were it the job's only fault */
    double in_operations_ns; /* of its excess, inside its rank's collectives and messages */
    double gain_ns;          /* from putting it right, and no other */
};

/* The typed evidence of a slowdown. Times are of a mean step in it, and negative if unknown. */
struct evidence {
    struct verdict *verdict;
    const struct slowdown *slow;
    double step_ns, usual_ns;            /* as observed; the latter before any change */
    double before_ns, after_ns;          /* as observed before it, and at its end */
    double own_ns, peers_ns, earlier_ns; /* of its share, transfers or work */
    double shares_ns[SHARE_PEERS], excess_ns[SHARE_PEERS]; /* of the worst rank */
    double kernels, usual_kernels;                         /* if there were more of them */
    const struct link *link;                               /* the slowest */
    bool is_going_on, is_whole_job;
    struct source source;
    struct place place;
    enum phase phase;      /* that has most of the excess, or PHASE_COUNT */
    bool restarts_workers; /* in most of those steps */
};

/* roles.c. It and the next return false when out of memory. */
bool roles_find(struct search *search);
/* baseline.c */
bool baselines_find(struct search *search);
/* costs.c: sets each slowdown's cost and gain, and drops those that cost too little. */
void costs_find(struct search *search);
/* How many steps to replay for one purpose. */
size_t search_count_replays(const struct search *search);
/* Calls back for some of its steps. Each stands for `weight` of them. */
typedef void (*sample_fn)(struct search *search, void *context, size_t at, double weight);
void slowdown_each_sample(struct search *search, const struct slowdown *slow, sample_fn on_sample,
                          void *context);
/* The median step, with all that was not dropped put right. */
double costs_ideal_step_ns(struct search *search);

/* Brings a rank that is busier than the other down to it, in the shares where it is. */
void baseline_level_with(struct baseline *base, const struct baseline *other);
/* How much more than its baseline the rank had of that share, as far as it was busier for it. */
double baseline_excess_ns(const struct search *search, size_t rank, enum share share, size_t at);
/* Whether a device's queue can hide that share, which a healthy host has. */
bool share_is_launching(enum share share);
/* What a rank has to do, as opposed to what stalls it. */
bool share_is_work(enum share share);
double shares_work_ns(const double *shares);
double row_work_ns(const struct step_row *row);

/* device_steps.c */
bool is_only_the_queue(const struct search *search, const struct slowdown *slowdown);

/* unmarked_waits.c. Returns whether some ranks lack the device records that others have. */
bool unmarked_waits_find(const struct search *search);

/* launch_stalls.c, and then untimed_waits.c: these correct the device's shares, by the roles. */
void launch_stalls_charge(const struct search *search);
void untimed_waits_divide(struct search *search);

/* stretches.c: finds up to MAX_EPISODES in `excess_ns` that would matter, and counts them. */
size_t stretches_find(const struct search *search, const double *excess_ns, enum share share,
                      struct stretch *found);
struct stretch stretch_of(const struct search *search, const double *excess_ns, size_t first,
                          size_t end);
/* Whether it matters, if `scale` of its excess delays the job. */
bool stretch_matters(const struct search *search, const struct stretch *stretch, enum share share,
                     double scale);
/* Whether it has come every so many steps, from the first to the last, like an evaluation. */
bool stretch_is_routine(const struct search *search, const struct stretch *stretch);
/* By what share a time with that jitter can drift, over so many steps, with no fault. */
double drift_share(const struct search *search, double jitter, size_t count);
/* The same, for a series in a stretch against the steps before it, where it was at `level_ns`. */
double stretch_drift_ns(const struct search *search, const struct stretch *stretch,
                        struct series series, double jitter, double level_ns);
/* By what share that work could rise for good, if its CPU only became slower. */
double slow_cpu_share(struct series work);
/* Whether the stretch's mean exceeds the reference's by more than chance, and by `least_ns`. */
bool stretch_stands_out(const struct stretch *stretch, struct series own, struct series reference,
                        double least_ns);
/* By how much the mean step in it exceeds the median one before it. */
double stretch_growth_ns(const struct search *search, const struct stretch *stretch);

/* The detectors, in the order in which they run. */
void detect_slow_ranks(struct search *search);
void detect_echoes(struct search *search);
void detect_slow_links(struct search *search);
void detect_long_stage(struct search *search);
void detect_uneven_load(struct search *search);
/* These two run once the others' costs are known, and set their own. */
void detect_longer_waits(struct search *search);
void detect_hidden_loaders(struct search *search);
void put_ranks_right(const struct search *search, const struct slowdown *slow, size_t at);
bool slowdown_has_member(const struct slowdown *slow, uint32_t member);
/* Of a slowdown whose members are ranks. */
bool slowdown_is_on_all(const struct search *search, const struct slowdown *slow);

/* slowdowns.c. Close it even if it did not open, which means that memory ran out. */
bool search_open(struct search *search, struct verdict *verdict, struct judged_job *job);
void search_close(struct search *search);
/* Takes the slowdown's buffers, and copies its part of `excess_ns`. */
void search_add(struct search *search, struct slowdown *slow, const double *excess_ns);
/* The positions that both have. */
size_t stretches_overlap(const struct stretch *a, const struct stretch *b);

/* side_effects.c: sets each slowdown's `fault`. They must not move after that. */
void side_effects_find(struct search *search);
/*
 * On a machine that has become slower, interrupts, wake-ups, loaders and transfers take longer too,
 * and one rank may be hit hardest. None is the cause, even if the rise in all ranks' work is taken
 * for noise.
 */
bool comes_of_slower_cpus(const struct search *search, const struct slowdown *slow);
/* A rise in all ranks' work that the optimizer has too. Larger batches would leave that as it was.
 */
bool is_slower_machine(const struct search *search, const struct slowdown *slow);
/* Once the findings are made: moves what proved to be waits to SHARE_PEERS, for the charts. */
void side_effects_mark_waits(const struct search *search);
/* Makes one slowdown of those that many ranks have in the same share and steps. */
void slowdowns_merge(struct search *search, bool within_roles);

/* waiters.c: fills the job's `waits`. */
bool waiters_find(struct search *search);
/* Counts the ranks that wait for the finding's, directly and through others. */
bool waiters_count(struct search *search, const struct slowdown *slow, struct finding *finding);

/* suspects.c: what the job's sums say of the ranks that were not read. */
const struct judged_job *sums_job(const struct verdict *verdict);
/* If so, no rank that was not read came last in any of the steps. */
bool sums_have_all_ranks(const struct verdict *verdict);
/* detect_links.c: appends the members of the link that most exceeds its like, and of some of those.
 */
void links_list_suspects(struct search *search, struct buffer *ranks);

/* places.c: sets the evidence's place and phase, for a slowdown of ranks. */
void places_find(const struct search *search, const struct inquiry *inquiry,
                 struct evidence *evidence);
/* For one with no steps to compare: where the worst rank, or its worker, spends most time. */
struct place places_find_largest(const struct search *search, const struct slowdown *slow);

/* evidence.c: makes a finding of the slowdown. */
void evidence_add_finding(struct search *search, const struct slowdown *slow);
/* output/explain.c: writes the finding's texts. */
void explain_slowdown(struct verdict *verdict, const struct evidence *evidence,
                      struct finding *finding);
