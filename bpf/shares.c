/* Divides the rings and the entries of the maps among users, so that one cannot fill them. */
#include "bpf/probes_private.h"
#include "proto/util/tenant.h"

#define ENTRIES_PER_USER (PROBE_THREADS / 4 * 3)
#define RECOUNT_NS (200 * MS_NS)

unsigned shares_user_index(struct probes *probes, uint64_t tenant)
{
    int32_t entry_quota = probes->options.entries_per_user ?: ENTRIES_PER_USER;
    unsigned index = 0;

    for (unsigned i = 0; i < probes->user_end; i++)
        if (probes->users[i].leases && probes->users[i].tenant == tenant)
            return i;
    while (probes->users[index].leases)
        index++;
    probes->user_end = MAX(probes->user_end, index + 1);
    probes->users[index] = (struct ring_user){
        .tenant = tenant, .entry_quota = tenant_is_trusted(tenant) ? INT32_MAX : entry_quota};
    probes->shared[index].free_entries = probes->users[index].entry_quota;
    return index;
}

static bool is_in_ring(const struct probes *probes, int lease, unsigned ring)
{
    return probes->leases[lease].owner && probes->shared[lease].ring == ring;
}

/* An eighth of the ring is reserved for exit events, and for CPUs that race past a budget. */
void shares_divide_ring(struct probes *probes, unsigned ring)
{
    uint16_t leases_of_user[PROBE_LEASES] = {0};
    unsigned users = 0;

    for (int i = 0; i < probes->lease_end; i++)
        if (is_in_ring(probes, i, ring))
            users += !leases_of_user[probes->shared[i].user]++;
    for (int i = 0; users && i < probes->lease_end; i++)
        if (is_in_ring(probes, i, ring))
            probes->shared[i].budget =
                probes->options.ring_bytes / 8 * 7 / users / leases_of_user[probes->shared[i].user];
}

int shares_take_entry(struct probes *probes, int lease)
{
    __s32 *free_entries = &probes->shared[probes->shared[lease].user].free_entries;

    if (__atomic_load_n(free_entries, __ATOMIC_RELAXED) <= 0)
        return -EDQUOT;
    __atomic_fetch_sub(free_entries, 1, __ATOMIC_RELAXED);
    return 0;
}

/* The values of proc_filter_map and thread_map both begin with their owner. */
static bool count_entry(struct probes *probes, const void *key, const void *value)
{
    const struct probe_owner *owner = value;

    if (owner->generation && lease_is_current(probes, owner->lease, owner->generation))
        probes->users[probes->shared[owner->lease].user].freed--;
    return true;
}

void shares_recount_entries(struct probes *probes)
{
    bool is_short = false;

    for (unsigned i = 0; i < probes->user_end; i++) {
        struct ring_user *user = &probes->users[i];
        int32_t free_entries = __atomic_load_n(&probes->shared[i].free_entries, __ATOMIC_RELAXED);

        user->freed = (int64_t)user->entry_quota - free_entries;
        is_short |= user->leases && free_entries < user->entry_quota / 4;
    }
    if (!is_short || monotonic_ns() - probes->counted_ns < RECOUNT_NS)
        return;
    probes->counted_ns = monotonic_ns();
    map_filter(probes, probes->skeleton->maps.proc_filter_map, count_entry);
    map_filter(probes, probes->skeleton->maps.thread_map, count_entry);
    for (unsigned i = 0; i < probes->user_end; i++)
        __atomic_fetch_add(&probes->shared[i].free_entries, (__s32)probes->users[i].freed,
                           __ATOMIC_RELAXED);
}
