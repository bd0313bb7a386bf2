/* Keeps a bounded list of the processes that held a CPU the longest. */
#include "proto/record/holders.h"

#include <stdlib.h>
#include <string.h>

void holders_add(struct holder_share *shares, uint32_t *count, uint32_t capacity, uint32_t pid,
                 const char *comm, uint64_t held_ns)
{
    struct holder_share *smallest = shares;

    if (!pid || !held_ns)
        return; /* pid 0 is the idle task, which delays nobody */
    for (struct holder_share *share = shares; share < shares + *count; share++) {
        if (share->pid == pid) {
            share->held_ns += held_ns;
            return;
        }
        if (share->held_ns < smallest->held_ns)
            smallest = share;
    }
    if (*count < capacity)
        smallest = &shares[(*count)++];
    else if (smallest->held_ns >= held_ns)
        return;
    *smallest = (struct holder_share){.held_ns = held_ns, .pid = pid};
    memcpy(smallest->comm, comm, strnlen(comm, COMM_BYTES - 1));
}

static int largest_first(const void *left, const void *right)
{
    const struct holder_share *a = left, *b = right;

    return ORDER(b->held_ns, a->held_ns);
}

void holders_attach(struct holder_share *shares, uint32_t count, struct rankscope_holder *list,
                    activity_t *activity)
{
    if (count > 1)
        qsort(shares, count, sizeof(*shares), largest_first);
    for (uint32_t i = 0; i < count; i++)
        list[i] = (struct rankscope_holder){shares[i].comm, shares[i].held_ns, shares[i].pid};
    activity->holders = list;
    activity->holder_count = count;
}
