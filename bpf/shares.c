/* Divides the rings and the places in the maps among users, so that one cannot fill them. */
#include "bpf/probes_private.h"
#include "proto/util/tenant.h"

#define PLACES_OF_USER (PROBE_THREADS / 4 * 3)
#define CENSUS_NS (200 * MS_NS)

void shares_join(struct probes *probes, int lease, uint64_t tenant)
{
    unsigned index = 0;

    while (index < probes->user_end &&
           !(probes->users[index].leases && probes->users[index].tenant == tenant))
        index++;
    if (index == probes->user_end) {
        int32_t places = probes->options.places_of_user ?: PLACES_OF_USER;

        for (index = 0; probes->users[index].leases;)
            index++;
        probes->user_end = MAX(probes->user_end, index + 1);
        probes->users[index] = (struct ring_user){
            .tenant = tenant, .places = tenant_is_trusted(tenant) ? INT32_MAX : places};
        probes->shared[index].free_places = probes->users[index].places;
    }
    probes->users[index].leases++;
    probes->shared[lease].user = index;
}

void shares_leave(struct probes *probes, int lease)
{
    probes->users[probes->shared[lease].user].leases--;
}

static bool is_in_ring(const struct probes *probes, int lease, unsigned ring)
{
    return probes->leases[lease].owner && probes->shared[lease].ring == ring;
}

/* An eighth is kept back for races and for exit events. */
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

bool shares_take_place(struct probes *probes, int lease)
{
    __s32 *free_places = &probes->shared[probes->shared[lease].user].free_places;

    if (__atomic_load_n(free_places, __ATOMIC_RELAXED) <= 0)
        return false;
    __atomic_fetch_sub(free_places, 1, __ATOMIC_RELAXED);
    return true;
}

/* The values of proc_filter_map and thread_map both begin with their owner. */
static bool count_place(struct probes *probes, const void *key, const void *value)
{
    const struct probe_owner *owner = value;

    if (owner->generation && lease_is_current(probes, owner->lease, owner->generation))
        probes->users[probes->shared[owner->lease].user].freed--;
    return true;
}

void shares_return_places(struct probes *probes)
{
    bool is_short = false;

    for (unsigned i = 0; i < probes->user_end; i++) {
        struct ring_user *user = &probes->users[i];
        int32_t free_places = __atomic_load_n(&probes->shared[i].free_places, __ATOMIC_RELAXED);

        user->freed = (int64_t)user->places - free_places;
        is_short |= user->leases && free_places < user->places / 4;
    }
    if (!is_short || monotonic_ns() - probes->counted_ns < CENSUS_NS)
        return;
    probes->counted_ns = monotonic_ns();
    map_filter(probes, probes->skeleton->maps.proc_filter_map, count_place);
    map_filter(probes, probes->skeleton->maps.thread_map, count_place);
    for (unsigned i = 0; i < probes->user_end; i++)
        __atomic_fetch_add(&probes->shared[i].free_places, (__s32)probes->users[i].freed,
                           __ATOMIC_RELAXED);
}
