/* The state that probes.c, loader.c, rings.c and shares.c share. */
#pragma once

#include "bpf/probes.h"
#include "bpf/shared.h"
#include "proto/util/buffer.h"
#include "proto/util/table.h"

#include <probes.skel.h>

#define MAP_FD(probes, name) bpf_map__fd((probes)->skeleton->maps.name)

enum hook_class {
    HOOKS_CORE,   /* attached while any trainer is followed */
    HOOKS_MEMORY, /* attached while the memory events are on as well */
    HOOK_CLASS_COUNT,
};

struct hook_programs {
    const char *name;
    enum hook_class group;
    struct bpf_program *programs[5]; /* ends with NULL */
};

struct lease {
    void *owner; /* NULL: free */
    uint32_t rank;
    uint64_t consumed, lost_reported; /* bytes read from the ring; lost events already reported */
};

/* A user who has leases. */
struct ring_user {
    uint64_t tenant;
    unsigned leases;
    int32_t entry_quota;
    int64_t freed; /* entries that were taken and are no longer in use; set by a recount */
};

struct probes {
    struct probes_options options;
    struct probe_settings settings;

    struct rankscope_bpf *skeleton;
    struct hook_programs hook_table[HOOK_COUNT];
    struct hook hooks[HOOK_COUNT];
    struct buffer links[HOOK_COUNT]; /* of struct bpf_link * */
    bool attached[HOOK_CLASS_COUNT];

    int wake_fd; /* an epoll set that wraps `reader`'s, and stays valid when `reader` is replaced */
    struct probe_lease *shared; /* lease_map, mapped */
    struct lease leases[PROBE_LEASES];
    int lease_end; /* one past the highest lease ever used */
    unsigned ring_leases[PROBE_RINGS], lease_count;
    uint32_t last_generation, epoch;
    struct ring_user users[PROBE_LEASES];
    unsigned user_end;
    int64_t counted_ns, swept_ns; /* times of the last recount and the last sweep */
    bool needs_sweep;             /* the maps have entries of leases that have ended */

    struct ring_buffer *reader;
    struct table pending_details; /* by thread id */
    struct table open;            /* off-CPU spans that have not ended, by thread id */
    int64_t open_at_ns;           /* when `open` was listed */
};

/* Loads the programs and tries each hook. Destroy the skeleton even on failure. */
int hooks_load(struct probes *probes, error_text *error);
/* If the kernel refuses a hook, its `works` is cleared and it is not tried again. */
void hooks_set_attached(struct probes *probes, enum hook_class group, bool attached);

/* Removes the map entries of ended leases. While leases remain, it runs at most every SWEEP_NS. */
void maps_sweep(struct probes *probes);

int rings_open(struct probes *probes, error_text *error);
void rings_close(struct probes *probes);

/* Finds the tenant's element of `users`, or takes a free one. */
unsigned shares_user_index(struct probes *probes, uint64_t tenant);
/* Divides the ring's bytes equally among its users, and each user's part among their leases. */
void shares_divide_ring(struct probes *probes, unsigned ring);
int shares_take_entry(struct probes *probes, int lease);
/* If a user's quota of map entries runs low, recounts the entries and credits the deleted ones. */
void shares_recount_entries(struct probes *probes);

bool lease_is_current(const struct probes *probes, uint32_t lease, uint32_t generation);
/* Visits each entry of a hash map, and deletes those for which `keep` returns false. */
void map_filter(struct probes *probes, const struct bpf_map *map,
                bool (*keep)(struct probes *probes, const void *key, const void *value));
