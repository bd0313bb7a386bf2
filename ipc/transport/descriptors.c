/* Counts free descriptors without taking any, since the host's threads may need them. */
#include "ipc/transport/descriptors.h"

#include "proto/util/base.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#define RESERVE 48
#define RESERVE_PER_CPU 6 /* three page-fault counters and their links */
#define BATCH 128

bool descriptors_are_spare(enum descriptor_use use)
{
    static atomic_int cpus; /* cached, because the query needs a descriptor */
    struct pollfd batch[BATCH];
    struct rlimit limit;

    if (!cpus)
        cpus = get_nprocs_conf();
    if (getrlimit(RLIMIT_NOFILE, &limit))
        return true;
    int next = (int)MIN(limit.rlim_cur, INT_MAX);
    int wanted = (int)use * MIN(RESERVE + RESERVE_PER_CPU * cpus, next / 8 + 1);
    /* poll() marks unused numbers with POLLNVAL. Start at the top: Linux allocates the lowest. */
    while (wanted > 0 && next) {
        nfds_t count = (nfds_t)MIN(next, BATCH);

        for (nfds_t i = 0; i < count; i++)
            batch[i] = (struct pollfd){.fd = --next};
        poll(batch, count, 0);
        for (nfds_t i = 0; i < count; i++)
            wanted -= batch[i].revents == POLLNVAL;
    }
    return wanted <= 0;
}
