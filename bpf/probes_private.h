/* What the leases and the ring reader share. */
#pragma once

#include "bpf/loader.h"
#include "bpf/shared.h"
#include "proto/util/table.h"

#define MAP_FD(probes, name) bpf_map__fd((probes)->skeleton->maps.name)

struct lease {
    void *owner; /* NULL: free */
    uint32_t rank;
    uint64_t consumed, lost_reported;
};

/* A user who has leases. */
struct ring_user {
    uint64_t tenant;
    unsigned leases;
    int32_t places;
    int64_t freed; /* places that were taken and are no longer in use, once they are counted */
};

struct probes {
    struct probes_options options;
    struct loader *loader;
    const struct rankscope_bpf *skeleton;
    struct probe_settings settings;
    int wake_fd; /* an epoll set that holds the reader's, so that it outlives each reader */
    struct probe_lease *shared;
    struct lease leases[PROBE_LEASES];
    int lease_end; /* no lease from here on has been used */
    unsigned sharers[PROBE_RINGS], lease_count;
    uint32_t last_generation, epoch;
    struct ring_user users[PROBE_LEASES];
    unsigned user_end;
    int64_t counted_ns, swept_ns;
    bool is_unswept; /* the maps have entries of leases that have ended */

    struct ring_buffer *reader;
    struct table
        preludes; /* by thread id: holders and stacks of an off-CPU event that is still to come */
    struct table open; /* by thread id */
    int64_t open_at_ns;
};

/* Removes the entries of ended leases, unless it has just done so. */
void maps_sweep(struct probes *probes);

int rings_open(struct probes *probes, error_text *error);
void rings_close(struct probes *probes);

void shares_join(struct probes *probes, int lease, uint64_t tenant);
void shares_leave(struct probes *probes, int lease);
/* Equal budgets for the ring's users, and within those for their leases. */
void shares_divide_ring(struct probes *probes, unsigned ring);
bool shares_take_place(struct probes *probes, int lease);
/* Counts the maps' entries if a user is short of places, and gives back those that are free. */
void shares_return_places(struct probes *probes);

bool lease_is_current(const struct probes *probes, uint32_t lease, uint32_t generation);
/* Visits each entry of a hash map, and deletes those for which `keep` returns false. */
void map_filter(struct probes *probes, const struct bpf_map *map,
                bool (*keep)(struct probes *probes, const void *key, const void *value));
