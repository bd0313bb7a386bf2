/*
 * A job's final state as a wait graph, and the typed findings that come of it. docs/hangs.md has
 * the method. The stages are declared in the order in which hang.c calls them.
 */
#pragma once

#include "plugin/verdict/private.h"

#define ADVICE_FOR_NEW_GROUP                                                                       \
    "call new_group on every rank, member or not, for every group and in the same order"

/* Of the different calls at one number, or the waits of one cycle, so many are shown. */
#define MAX_SIDES 8

/* What shows that a rank in an overdue step is not stuck. The later ones say more. */
enum progress {
    PROGRESS_NONE,
    PROGRESS_RANGES, /* it has lately begun a range or a collective */
    PROGRESS_WORK,   /* its page faults, I/O or kernels keep ending, or its workers' do */
    PROGRESS_PAUSE,  /* it is awake in a checkpoint, or in another rare range */
};

/* A rank or a group. A rank waits for a group or a peer, and a group for its late members. */
struct node {
    struct edge *out, *in;
    struct rank_state *rank; /* NULL for a group */
    struct node *next;       /* in the latest search that reached it */
    unsigned search;         /* the number of that search */
};

struct edge {
    struct node *from, *to;
    struct edge *next_out, *next_in;
    struct group *group;
    const struct operation *operation; /* that `from` waits in; NULL if that is a group */
};

struct rank_state {
    const struct rank_steps *rank;
    struct node node;
    struct member *memberships;
    const struct edge *wait; /* the one that best says what it waits for; NULL if for nothing */
    int64_t still_ns;        /* since it last began anything */
    int64_t waited_ns;       /* in `wait` */
    int64_t gave_up_ns;      /* when it first timed out on a late rank; else INT64_MAX */
    enum share doing;        /* what holds it up: its long wait, or else its largest share */
    enum progress progress;
    bool is_stopped, is_asleep, has_ended;
    bool is_in_kernel; /* one that is overdue, while its thread waits or spins */
    bool is_behind;    /* another rank waits in an operation that it has not entered */
    bool came_late;    /* it entered an operation only after a rank had timed out in it */
    bool is_named;     /* by a finding */
    bool is_awaited;   /* and no member of that group is further behind */
};

struct member {
    struct rank_state *state;
    struct group *group;
    const struct communicator *communicator; /* NULL if the rank has no record of it */
    struct member *next_of_group, *next_of_rank;
    uint64_t entered; /* how many operations; without numbers, 1 while it is in one */
};

enum group_kind {
    GROUP_COLLECTIVES,
    GROUP_MESSAGES,
    GROUP_INIT,      /* the calls of init_process_group, which every rank must make */
    GROUP_NEW_GROUP, /* the same for new_group */
};

/* One communicator, over all ranks. */
struct group {
    struct entry entry;
    struct node node;     /* for operations that a member is late for */
    struct node transfer; /* for those that none in the data is late for; it has no edges */
    const char *name;
    const struct communicator *declared; /* one that lists its members, or NULL */
    struct member *members;              /* those that have a final state */
    size_t member_count, absent_count;
    uint64_t least, most;  /* of `entered` */
    uint64_t least_failed; /* of those members that failed by themselves */
    enum group_kind kind;
    bool is_unnumbered, has_conflict, is_queued;
    bool has_completed; /* the long last operation of a dead member did not time out */
};

/* The ranks that made one call, where others made another. */
struct side {
    const struct rank_state *first;
    const struct group *group;
    const struct operation *operation; /* NULL if they made none */
    const struct rank_state *awaited;  /* in a cycle: one rank that they wait for */
    struct buffer ranks;               /* of uint32_t */
};

enum conflict_kind {
    CONFLICT_CALLS,     /* the calls at one number differ */
    CONFLICT_SKIPPED,   /* a rank went on without the call that others wait in */
    CONFLICT_SHIFTED,   /* a rank made one call more, fewer or other, and they went on */
    CONFLICT_NEW_GROUP, /* ranks have not called new_group equally often */
    CONFLICT_CYCLE,
};

/* A mismatch or a deadlock. */
struct conflict {
    enum conflict_kind kind;
    const struct group *group; /* NULL if a cycle has several */
    struct side sides[MAX_SIDES];
    size_t side_count;
    bool has_more_sides;
    const struct rank_state *odd; /* NULL if nothing tells the sides apart */
    struct buffer ranks;          /* of uint32_t: those at fault */
    int64_t waited_ns;
    bool is_open; /* ranks are still in it, so it cannot be a pause */

    /* How it may have come about. Each may be NULL. */
    const struct departure *departure; /* of `odd` */
    const struct rank_state *left_loop, *skipped_backward;
    uint64_t skipped_step;
};

enum hang {
    NO_HANG,
    MAY_HANG,
    HANGS
};

struct job_state {
    struct verdict *verdict;
    const struct judged_job *job;
    struct rank_state *ranks; /* in order of rank */
    size_t count;
    struct table groups;
    struct arena arena;              /* of members and edges */
    struct buffer conflicts;         /* of struct conflict */
    const struct rank_state *waiter; /* the one that has waited longest, if any waits */
    const struct rank_state *busy;   /* the one with the best sign of progress, if any has one */
    const struct rank_state *first_dead;
    const struct rank_state *first_raised; /* if an exception came before all else */
    size_t counts[SHARE_COUNT];            /* of the ranks that are doing each */
    size_t in_kernels; /* of those that are known to be in a kernel, and not in a wait */
    unsigned searches;
    enum hang hang;
    int64_t limit_ns;       /* a wait that long is a hang */
    int64_t pause_limit_ns; /* after which even a rank that shows progress is hung */
};

enum hang_kind {
    HANG_STUCK,     /* its ranks do something else, or nothing */
    HANG_IN_KERNEL, /* a kernel on their devices has not ended */
    HANG_DIED,
    HANG_TIMED_OUT, /* its ranks were making progress, and others gave up on them */
    HANG_CONFLICT,
    HANG_TRANSFER, /* nobody is late for `wait` */
    HANG_ABSENT,   /* those that may be late for it are not in the data */
};

/* The model fills all of this but the finding's texts, which explain_hang() adds. */
struct hang_finding {
    struct finding finding;
    const struct rank_state *subject;    /* the first of its ranks, or NULL */
    const struct edge *wait;             /* one that ends at the subject, or NULL */
    struct buffer entered, late;         /* of uint32_t: the members of that wait's group */
    struct buffer absent;                /* of uint32_t */
    struct buffer followers;             /* of uint32_t: ranks that died as a result */
    size_t direct_count, indirect_count; /* of the ranks that wait for its ranks */

    enum hang_kind kind;
    enum share share; /* HANG_STUCK: what the subject has been doing, and for how long */
    double share_ns;
    struct source source;             /* of that */
    const struct contributor *worker; /* of the subject's, that it waits for; or NULL */
    enum cause worker_cause;
    bool worker_died; /* HANG_DIED: just before the subject */

    const struct conflict *conflict;
    size_t conflict_count; /* with that cause; the others only add their ranks */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `name` is being declared. */
#define EACH_RANK(name, state)                                                                     \
    for (struct rank_state *name = (state)->ranks; name < (state)->ranks + (state)->count; name++)
#define EACH_MEMBER(name, group)                                                                   \
    for (struct member *name = (group)->members; name; name = name->next_of_group)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline uint32_t rank_number(const struct rank_state *rank)
{
    return rank->rank->trainer.rank;
}

static inline bool has_left(const struct rank_state *rank)
{
    return rank->has_ended && !rank_steps_has_died(rank->rank);
}

static inline bool is_short_of_cpu(enum share share)
{
    return share >= SHARE_FOREIGN_CPU && share <= SHARE_THROTTLED;
}

/* Its time goes to something that a wait for peers, or for a device, does not look like. */
static inline bool has_own_cause(const struct rank_state *rank)
{
    return rank->doing > SHARE_THROTTLED && rank->doing != SHARE_PEERS;
}

/* A kernel with a transfer fused into it waits for peers, and then most ranks are in one. */
static inline bool is_in_fused_kernel(const struct job_state *state, const struct rank_state *rank)
{
    const struct running_kernel *kernel = &rank->rank->running_kernel;

    return rank->is_in_kernel && (kernel->may_be_wait || 2 * state->in_kernels > state->count);
}

/* A rank in the data has not entered the operation. */
static inline bool is_held(const struct edge *wait)
{
    return wait->to != &wait->group->transfer;
}

static inline bool is_as_usual(const struct operation *operation)
{
    return operation->period_steps || (operation->usual_steps && !operation->is_early);
}

static inline bool is_setup(const struct group *group)
{
    return group->kind == GROUP_INIT || group->kind == GROUP_NEW_GROUP;
}

/* progress.c: what each rank is doing. Sets what needs no other rank. */
void progress_measure(const struct job_state *state, struct rank_state *rank);
/* It came after its peers had timed out, so it is judged by the time for which it was away. */
void progress_note_late(struct rank_state *rank, int64_t away_ns);
/* Sets `is_asleep` and `progress`, once its waits are known. */
void progress_find(const struct job_state *state, struct rank_state *rank);
/* How long the wait that it is now in has lasted, or 0 if that is under half of the hang limit. */
int64_t progress_long_wait_ns(const struct job_state *state, const struct rank_steps *rank);
/* What ended by this time does not explain a hang: the start of that wait, or a hang limit ago. */
int64_t progress_recent_after_ns(const struct job_state *state, const struct rank_steps *rank);
bool progress_is_save(const struct rank_state *rank);
/* The signal, if it is one that comes from a person, a launcher or a scheduler; else 0. */
uint32_t outside_signal(const struct rank_steps *rank);

/* hang_groups.c: joins the ranks' communicators into groups. */
void groups_find(struct job_state *state);
/* NULL if it is not in the data. */
struct rank_state *find_rank(const struct job_state *state, uint32_t number);
/* NULL if that operation is not among those that were kept. */
const struct operation *member_operation(const struct member *member, uint64_t seq);
const struct operation *member_latest(const struct member *member);
/* Its latest operations may be among the records that it lost. */
bool has_lost_count(const struct rank_steps *rank);
/* Whether the member died after a long last operation, and so may have timed out in it. */
bool died_of_timeout(const struct job_state *state, const struct member *member,
                     const struct operation *operation);
bool is_message(const struct operation *operation);
/* These append uint32_t. */
void list_rank(const struct job_state *state, struct buffer *list, const struct rank_state *rank);
void group_list_absent(const struct job_state *state, const struct group *group,
                       struct buffer *list);
/* Also drops repeats. */
void sort_ranks(struct buffer *list);

/* hang_waits.c: gives each rank its edges. */
void waits_find(struct job_state *state);

/* hang_mismatch.c: adds a conflict for each group whose members disagree. */
void mismatches_find(struct job_state *state);
/* Adds the rank to the side with that index, which may be the next new one. */
void conflict_join(const struct job_state *state, struct conflict *conflict, size_t index,
                   const struct side *side);
/* Takes its lists. */
void conflict_add(struct job_state *state, struct conflict *conflict);
void conflict_free(struct conflict *conflict);

/* hang_graph.c */
struct edge *graph_link(struct job_state *state, struct node *from, struct node *to,
                        struct group *group, const struct operation *operation);
/* Gives each group its edges, marks the ranks that are awaited, and adds a conflict a cycle. */
void graph_close(struct job_state *state);
/* Counts the ranks that wait for those of the finding, and picks its `wait`. */
void graph_find_waiters(struct job_state *state, struct hang_finding *found);

/* progress_limits.c: whether the job has stood still for long enough. */
enum hang progress_judge(const struct job_state *state);

/* These two fill `roots`, which starts empty, and return whether they have found any. */
/* hang_places.c: the ranks whose exception came before any other death or time-out. */
bool exceptions_find_roots(struct job_state *state, struct buffer *roots);
/* hang_stacks.c: for a job whose ranks have no agent. */
bool stacks_find_roots(struct job_state *state, struct buffer *roots);
/* hang_places.c: sets the finding's place and exception. `timed` is the rank that it is about. */
void hang_find_place(struct hang_finding *found, const struct rank_state *timed);

/* hang_findings.c. `roots` is of struct rank_state *. Each adds one finding for each cause. */
void report_stuck(struct job_state *state, const struct buffer *roots);
void report_deaths(struct job_state *state, const struct buffer *roots);
void report_timeout(struct job_state *state, const struct buffer *roots);
void report_conflicts(struct job_state *state);
/* No rank in the data is late for this wait. */
void report_wait(struct job_state *state, const struct edge *wait);

/* explain_hang.c and explain_hang_conflict.c */
void explain_hang(const struct job_state *state, struct hang_finding *found);
void explain_overdue(const struct job_state *state);
/* Also sets the advice. */
void write_conflict(struct hang_finding *found, FILE *out);
void write_sides_stacks(const struct conflict *conflict, FILE *out);
void write_group(const struct group *group, FILE *out);
void write_ranks(const struct buffer *ranks, FILE *out);
void write_operation(const struct group *group, const struct operation *operation, FILE *out);
void write_exit(const activity_t *exit, FILE *out);
