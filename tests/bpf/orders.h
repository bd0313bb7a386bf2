/* What a test tells its trainer to do, and what the kernel's own counters then say. */
#pragma once

#include <stdint.h>

/* An action that runs "until released" ends when one more byte comes on standard input. */
enum action {
    DO_SPIN,         /* until released */
    DO_BURN,         /* `amount` ns of CPU time */
    DO_CYCLE,        /* burns `amount` ns, then sleeps for a millisecond, until released */
    DO_SLEEP,        /* `amount` ns */
    DO_LISTEN,       /* sleeps in read(), until released */
    DO_LOCK,         /* waits on a futex for `amount` ns */
    DO_VFORK,        /* waits, uninterruptibly, for a child that takes `amount` ns */
    DO_MAP,          /* `amount` bytes of private memory, for DO_WRITE and DO_READ */
    DO_MAP_SHARED,   /* the same of shared memory */
    DO_MAP_FILE,     /* the same of the data file, without read-ahead */
    DO_WRITE,        /* to each page of the mapping */
    DO_READ,         /* from each page of the mapping */
    DO_READ_FILE,    /* `amount` bytes of the data file, through the page cache */
    DO_READ_DIRECT,  /* the same, a page at a time from the disk */
    DO_PREFETCH,     /* has the disk read each page of the mapping, and spins meanwhile */
    DO_BAD_ACCESS,   /* a fault that fails, and then DO_VFORK */
    DO_COMPACT,      /* all the machine's memory */
    DO_AWAIT_TIMERS, /* spins for `amount` timers; the result is how many found it on its CPU */
    DO_SEND_PACKETS, /* `amount` datagrams to a socket of its own */
    DO_EXIT,         /* with the status `amount` */
};

struct order {
    enum action action;
    int64_t amount;
};

/* The main thread's counters at one instant. It writes them before and after each action. */
struct counters {
    int64_t unix_ns, cpu_ns;
    int64_t run_delay_ns, turns; /* of /proc/PID/schedstat */
    int64_t minor_faults, major_faults;
    int64_t result;
};
