/* The agent's one instance, shared by its files. */
#pragma once

#include "ipc/identity.h"
#include "ipc/ring/ring.h"

#include <pthread.h>
#include <sys/types.h>

#define MAX_COMMUNICATORS 4096
#define FIRST_CALL_PATIENCE_NS (100 * MS_NS)

/* A trainer may close descriptors that are not its own, and then their numbers mean its files. */
struct owned_fd {
    int number;
    dev_t device;
    ino_t inode; /* 0: none */
};

struct clock_reading {
    uint64_t ticks;
    int64_t monotonic_ns, unix_ns;
};

struct host_clock {
    /* Atomic. */
    int64_t due_ns;
    bool is_given; /* by rankscope_device_clock() */
    bool has_anchor, is_stale;

    /* These belong to the thread that has claimed `due_ns`. */
    struct clock_reading last;
    struct ring_clock anchor;
};

struct partial_line {
    size_t length;
    char text[RING_LINE_BYTES];
};

/* What last began or numbered the step in progress. */
enum step_origin {
    STEP_FIRST,    /* the agent's start */
    STEP_COUNTED,  /* rankscope_step() */
    STEP_INFERRED, /* rankscope_step_inferred() */
    STEP_NUMBERED, /* rankscope_step_set() */
};

struct step_numbering {
    enum step_origin origin;
    uint64_t last_given;  /* to rankscope_step_set() */
    bool skips_inferred;  /* the program's own calls are ending its steps */
    bool may_be_repeated; /* no step but one that was inferred has ended since */
};

/* It lives in memory that a fork wipes, so a child starts as a process that has never called us. */
struct agent {
    struct ring *ring; /* set once, last of all that starting sets; read without the lock */
    uint64_t mask;
    uint32_t life;   /* differs from the parent's, to tell its spans and thread ids from ours */
    bool recording;  /* read without the lock */
    bool was_worker; /* only the agent's thread uses it */

    pthread_mutex_t step_lock; /* guards the step's slot and `numbering` */
    struct step_numbering numbering;

    /* `lock` guards the rest, and is never held across a call that waits. */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int start_result; /* not 0: starting failed, for good */
    int share_result; /* not 0: the ring is private memory so far, and takes no records */
    error_text share_error;
    bool has_warned;   /* of that */
    bool lacks_thread; /* read without the lock; the trainer's calls then register it */
    int64_t tended_ns; /* when they last tried to start the thread */
    char path[256];
    struct identity identity;
    uint64_t wanted;   /* counts the changes of identity */
    uint64_t answered; /* the last of them for which `result` is known */
    int result;
    error_text error;
    int64_t hope_until_ns; /* until when an exit waits for the first registration */
    bool ever_attached;
    bool in_session; /* the thread has taken an identity to the socket */
    bool may_nudge;  /* the socket is registered, and no message is half sent */
    struct owned_fd socket, memfd;
    int64_t sample_period_ns;     /* 0: the monitor wants no samples */
    bool is_sampling, in_sampler; /* the thread exists; and is in the program's callback */

    /* Atomic. */
    uint32_t threads; /* that have begun a span */
    uint64_t open_devices;
    uint64_t unrecorded;                                /* for want of a shared ring */
    uint64_t dropped[RANKSCOPE_CHANNEL_TASK_NAMES + 1]; /* a bit for each device */
    struct communicator {
        uint64_t hash, next_seq;
    } communicators[MAX_COMMUNICATORS];

    struct host_clock host_clock;
    pthread_mutex_t clocks_lock; /* guards the ring's `clocks` among writers */
    pthread_once_t kept_once;
    pthread_mutex_t lines_lock; /* guards `lines`, one for each dictionary */
    struct partial_line lines[RANKSCOPE_CHANNEL_TASK_NAMES - RANKSCOPE_CHANNEL_HASH_NAMES + 1];
};

/* NULL if the library could not set itself up. */
extern struct agent *agent __attribute__((visibility("hidden")));

/* Registers automatically if nothing has yet. False if the agent cannot work in this process. */
bool agent_start(void);
/* With the lock held. Without a shared ring, records are counted instead. */
void agent_set_recording(bool is_wanted);
/* With the lock held: waits for `changed`. False once the deadline has passed. */
bool agent_wait_until(int64_t deadline_ns);
/* Gives up after a second: exit() in a signal handler may have interrupted the lock's holder. */
bool agent_lock_in_time(void);
/* A detached thread that takes none of the trainer's signals. Returns 0 or an errno. */
int agent_start_thread(void *(*run)(void *));

static inline bool agent_is_started(void)
{
    return (agent && load_acquire(&agent->ring)) || agent_start();
}

/* Ask once for each record: if a monitor wants it and the ring cannot take it, it is counted. */
static inline bool agent_is_recording(void)
{
    if (!rankscope_enabled() || !agent_is_started())
        return false;
    if (load_acquire(&agent->recording))
        return true;
    if (rankscope_enabled())
        __atomic_fetch_add(&agent->unrecorded, 1, __ATOMIC_RELAXED);
    return false;
}

/* Returns its number, which may have changed, or -1. */
int owned_fd_take(struct owned_fd *fd, int number);
bool owned_fd_is_ours(const struct owned_fd *fd);
void owned_fd_close(struct owned_fd *fd);

/* spans.c */
void step_begin_first(struct ring *ring);
/* Moves the start of step 0 to now, unless another thread has stepped meanwhile. */
void step_restart_first(void);
void step_abandon(void);

/* sampler.c. Called with the lock held. */
void sampler_set_period(int64_t period_ns);

/* link.c. The first four are called with the lock held. */
/* Tells a monitor, if one listens, why this process has no ring at all. */
void link_report_failure(void);
void link_look_for_monitor(void);
void link_start(void);
void link_restart(void);
/* While the agent lacks its thread: tries again now and then, and registers with a new monitor. */
void link_tend(void);

/* request.c. Asks the monitor to read the ring now. False if the lock was taken. */
bool link_nudge(void);
