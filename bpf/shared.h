/* What the BPF programs and the monitor both see: map values and ring events. */
#pragma once

#include <linux/types.h>

#define PROBE_RINGS 16
#define PROBE_LEASES 1024
#define PROBE_PROCESSES 32768
#define PROBE_THREADS 32768
#define PROBE_SLICES 64 /* a power of two */
#define PROBE_COMM_BYTES 16
#define PROBE_KERNEL_FRAMES 32
#define PROBE_USER_FRAMES 48
#define PROBE_STACKS_HELD 4096
#define PROBE_BATCH_STALLS 64 /* a power of two */

/* The keys of trace_cfg_map. */
enum probe_setting {
    SETTING_SCHEDULER,
    SETTING_MEMORY,
    SETTING_SUM_BELOW_NS,
    SETTING_STACKS_FROM_NS, /* 0: no stacks */
    SETTING_COUNT,
};

struct probe_comm {
    char text[PROBE_COMM_BYTES];
} __attribute__((aligned(8)));

/* The value of proc_filter_map and kernel_filter_map. */
struct probe_owner {
    __u32 rank; /* for people who read the map */
    __u32 lease;
    __u32 generation;
};

/* A trainer's share of a ring. The monitor has this array mapped. */
struct probe_lease {
    __u32 generation; /* 0: free */
    __u32 ring;
    __u64 budget;   /* unread bytes that the lease may have in the ring */
    __u64 produced; /* bytes written, over all generations */
    __u64 consumed;
    __u64 lost;
    __u64 woken; /* the reader has been woken since it last read */
    __u64 wants_stacks;
    __u32 user;         /* index of the lease_map element that has this user's `free_entries` */
    __s32 free_entries; /* map entries left to the user with this index; the monitor refills it */
};

enum probe_type {
    PROBE_OFF_CPU,
    PROBE_PAGE_FAULT,
    PROBE_SWAP,
    PROBE_COMPACTION,
    PROBE_RECLAIM,
    PROBE_IRQ,
    PROBE_BATCH,
    PROBE_HOLDERS,
    PROBE_STACKS,
    PROBE_THREAD_ID,
    PROBE_EXIT,
    PROBE_SETUID,
};

/* The same values as enum rankscope_thread_state. */
enum probe_state {
    STATE_PREEMPTED = 1,
    STATE_SLEEPING,
    STATE_IO,
    STATE_BLOCKED,
    STATE_THROTTLED,
    STATE_STOPPED,
};

struct probe_head {
    __u16 type;
    __u16 lease;
    __u32 generation;
    __u32 pid, tid;
};

struct probe_stall {
    struct probe_head head;
    __u64 start_ns, end_ns, own_ns;
    struct probe_comm comm;
};

struct probe_short_stall {
    __u64 start_ns;
    __u32 length_ns, own_ns;
    __u32 type, unused;
};

/* One thread's short stalls. Only the used elements of `stalls` are written to the ring. */
struct probe_batch {
    struct probe_head head;
    struct probe_comm comm;
    struct probe_short_stall stalls[PROBE_BATCH_STALLS];
};

enum probe_sleep {
    SLEEP_ON_OTHER,
    SLEEP_ON_FUTEX,
    SLEEP_ON_TIMER,
};

/* What is known when a thread leaves its CPU, and who then wakes it. */
struct probe_switch_out {
    __u64 start_ns; /* 0 while the thread runs */
    __u32 next_pid, waker_pid, waker_tid;
    __u8 state, nested, has_stacks;
    __u8 sleeps_on; /* enum probe_sleep */
    struct probe_comm comm, next_comm, waker_comm;
};

struct probe_holder {
    __u64 held_ns;
    __u32 pid, unused;
    struct probe_comm comm;
};

struct probe_off_cpu {
    struct probe_head head;
    struct probe_switch_out switch_out;
    __u64 end_ns, run_delay_ns, throttled_ns;
    __u32 cpu;
    __u32 lead_ns; /* see measure_lead() */
    struct probe_holder last_holder;
};

/* Precedes its off-CPU event in the ring. Only the used elements of `holders` are written. */
struct probe_holders {
    struct probe_head head;
    __u64 start_ns; /* of that off-CPU event */
    struct probe_holder holders[PROBE_SLICES];
};

/* Precedes its off-CPU event, and is also the value of stack_map. Innermost frames come first. */
struct probe_stacks {
    struct probe_head head;
    __u64 start_ns;
    __u32 kernel_count, user_count;
    __u64 kernel[PROBE_KERNEL_FRAMES], user[PROBE_USER_FRAMES];
};

struct probe_lifecycle {
    struct probe_head head;
    __u64 at_ns;
    __u32 value; /* a wait status, or a new thread's id in its own PID namespace */
    __u32 oom_killed;
    struct probe_comm comm;
};

enum probe_stall_slot {
    SLOT_FAULT,
    SLOT_COMPACTION,
    SLOT_RECLAIM,
    SLOT_HARD_IRQ,
    SLOT_SOFT_IRQ,
    SLOT_COUNT,
};

/* A thread's open stalls. */
struct probe_stalls {
    /* Grows by each ended span's own time, so that a stall can subtract the spans inside it. */
    __u64 accounted_ns;
    struct {
        __u64 start_ns, accounted_ns;
    } open[SLOT_COUNT];
    __u64 fault_address;
    __u64 fault_resumed_ns;   /* when the thread last came back from blocking in a stall */
    __u32 fault_call, unused; /* the system call in which the fault began */
};

/* The value of thread_map. */
struct probe_thread {
    struct probe_owner owner; /* must be first */
    __u32 epoch;              /* the value of epoch_map when `owner` was last checked */
    __u32 pid;
    __u32 cpu; /* the CPU that the thread waits for, or last ran on */
    struct probe_switch_out switch_out;
    __u64 run_delay_before;     /* the scheduler's total at the switch-out */
    __u64 runnable_ns;          /* 0 while it sleeps */
    __u64 queued_ns;            /* since when it has waited for this CPU */
    __u64 run_queue;            /* the address of its cfs_rq */
    __u64 throttled_before;     /* total_throttled() when the thread became runnable */
    struct probe_stalls stalls; /* while it is off its CPU */
};

/* The value of running_map. */
struct probe_running {
    struct probe_owner owner; /* its generation is 0 if the running thread is not followed */
    __u32 epoch, pid, tid;
    __u8 in_hard_irq, in_soft_irq, batch_is_locked, unused;
    __u32 batched; /* the number of stalls in `batch` */
    struct probe_stalls stalls;
    struct probe_batch batch;
};

#define PROBE_ASSERT_SIZE(type, size) _Static_assert(sizeof(struct type) == (size), "shared layout")
PROBE_ASSERT_SIZE(probe_lease, 64);
PROBE_ASSERT_SIZE(probe_stall, 56);
PROBE_ASSERT_SIZE(probe_off_cpu, 152);
PROBE_ASSERT_SIZE(probe_holders, 24 + 32 * PROBE_SLICES);
PROBE_ASSERT_SIZE(probe_stacks, 672);
PROBE_ASSERT_SIZE(probe_lifecycle, 48);
PROBE_ASSERT_SIZE(probe_batch, 32 + 24 * PROBE_BATCH_STALLS);
PROBE_ASSERT_SIZE(probe_thread, 248);
PROBE_ASSERT_SIZE(probe_running, 144 + sizeof(struct probe_batch));

/* The ring adds an 8-byte header to each event, which counts against the budget too. */
#define PROBE_COST(size) ((size) + 8)
