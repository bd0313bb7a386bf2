/* Leases the rings to trainers, and maintains the filter and configuration maps. */
#include "bpf/probes_private.h"

#include <bpf/bpf.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#define SHARED_BYTES (PROBE_LEASES * sizeof(struct probe_lease))
#define BATCH 256
#define SWEEP_NS (100 * MS_NS)

int probes_new(struct probes **out, const struct probes_options *options, error_text *error)
{
    struct probes *probes = calloc(1, sizeof(*probes));

    if (!probes)
        return fail_memory(error);
    probes->options = *options;
    probes->wake_fd = -1;
    probes->shared = MAP_FAILED;
    int result = hooks_load(probes, error);
    if (!result) {
        probes->wake_fd = epoll_create1(EPOLL_CLOEXEC);
        probes->shared = mmap(NULL, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED,
                              MAP_FD(probes, lease_map), 0);
        if (probes->wake_fd < 0 || probes->shared == MAP_FAILED)
            result = fail_errno(error, "cannot map the probes' leases");
    }
    if (result)
        probes_free(probes);
    else
        *out = probes;
    return result;
}

void probes_free(struct probes *probes)
{
    if (!probes)
        return;
    rings_close(probes);
    if (probes->shared != MAP_FAILED)
        munmap(probes->shared, SHARED_BYTES);
    close_if_open(probes->wake_fd);
    hooks_set_attached(probes, HOOKS_CORE, false);
    hooks_set_attached(probes, HOOKS_MEMORY, false);
    rankscope_bpf__destroy(probes->skeleton);
    free(probes);
}

const struct hook *probes_hooks(const struct probes *probes)
{
    return probes->hooks;
}

/* Call after changing a filter map, to invalidate the owners that the probes have cached. */
static void advance_epoch(struct probes *probes)
{
    probes->epoch = MAX(probes->epoch + 1, 1); /* 0 marks an empty cache */
    bpf_map_update_elem(MAP_FD(probes, epoch_map), &(uint32_t){0}, &probes->epoch, BPF_ANY);
}

static void update_hooks(struct probes *probes)
{
    hooks_set_attached(probes, HOOKS_CORE, probes->lease_count);
    hooks_set_attached(probes, HOOKS_MEMORY, probes->lease_count && probes->settings.memory);
}

void probes_configure(struct probes *probes, const struct probe_settings *settings)
{
    const uint64_t values[SETTING_COUNT] = {
        [SETTING_SCHEDULER] = settings->scheduler,
        [SETTING_MEMORY] = settings->memory,
        [SETTING_SUM_BELOW_NS] = (uint64_t)settings->sum_below_ns,
        [SETTING_STACKS_FROM_NS] = (uint64_t)settings->stacks_from_ns,
    };

    probes->settings = *settings;
    for (uint32_t key = 0; key < SETTING_COUNT; key++)
        bpf_map_update_elem(MAP_FD(probes, trace_cfg_map), &key, &values[key], BPF_ANY);
    update_hooks(probes);
}

static unsigned extreme_ring(const struct probes *probes, bool busiest)
{
    unsigned best = 0;

    for (unsigned ring = 1; ring < PROBE_RINGS; ring++)
        if (busiest ? probes->ring_leases[ring] > probes->ring_leases[best]
                    : probes->ring_leases[ring] < probes->ring_leases[best])
            best = ring;
    return best;
}

static void join_emptiest_ring(struct probes *probes, int lease)
{
    unsigned ring = extreme_ring(probes, false);

    probes->shared[lease].ring = ring;
    probes->ring_leases[ring]++;
    shares_divide_ring(probes, ring);
}

int probes_lease(struct probes *probes, void *owner, uint64_t tenant, uint32_t rank,
                 error_text *error)
{
    int lease = 0;

    if (probes->lease_count == PROBE_LEASES)
        return fail(error, -EDQUOT, "the probes follow at most %d trainers", PROBE_LEASES);
    int result = probes->reader ? 0 : rings_open(probes, error);
    if (result)
        return result;
    while (probes->leases[lease].owner)
        lease++;
    probes->lease_end = MAX(probes->lease_end, lease + 1);
    probes->lease_count++;
    probes->leases[lease].owner = owner;
    probes->leases[lease].rank = rank;
    probes->leases[lease].lost_reported = probes->shared[lease].lost;
    probes->shared[lease].user = shares_user_index(probes, tenant);
    probes->users[probes->shared[lease].user].leases++;
    join_emptiest_ring(probes, lease);
    probes->last_generation = MAX(probes->last_generation + 1, 1); /* 0 marks a free lease */
    probes->shared[lease].generation = probes->last_generation;
    update_hooks(probes);
    return lease;
}

void map_filter(struct probes *probes, const struct bpf_map *map,
                bool (*keep)(struct probes *probes, const void *key, const void *value))
{
    size_t key_size = bpf_map__key_size(map), value_size = bpf_map__value_size(map);
    char *keys = malloc(BATCH * (key_size + value_size));
    int fd = bpf_map__fd(map), result = 0;
    uint32_t position;

    /* In batches: stepping from key to key would start over whenever the kernel deleted one. */
    for (void *from = NULL; keys && !result; from = &position) {
        char *values = keys + BATCH * key_size;
        uint32_t count = BATCH;

        result = bpf_map_lookup_batch(fd, from, &position, keys, values, &count, NULL);
        if (result && result != -ENOENT) /* ENOENT marks the last batch */
            break;
        for (size_t i = 0; i < count; i++)
            if (!keep(probes, keys + i * key_size, values + i * value_size))
                bpf_map_delete_elem(fd, keys + i * key_size);
    }
    free(keys);
}

bool lease_is_current(const struct probes *probes, uint32_t lease, uint32_t generation)
{
    return lease < PROBE_LEASES && probes->shared[lease].generation == generation;
}

/* Each value begins with its owner, whose generation is 0 in an entry that is still being added. */
static bool keep_entry(struct probes *probes, const void *key, const void *value)
{
    const struct probe_owner *owner = value;

    return !owner->generation || lease_is_current(probes, owner->lease, owner->generation);
}

static bool keep_stacks(struct probes *probes, const void *key, const void *value)
{
    const struct probe_head *head = value;

    return lease_is_current(probes, head->lease, head->generation);
}

/* A sweep reads every entry, so it is rate-limited: many trainers may exit together. */
void maps_sweep(struct probes *probes)
{
    if (!probes->needs_sweep)
        return;
    if (probes->lease_count && monotonic_ns() - probes->swept_ns < SWEEP_NS)
        return;
    map_filter(probes, probes->skeleton->maps.proc_filter_map, keep_entry);
    map_filter(probes, probes->skeleton->maps.kernel_filter_map, keep_entry);
    advance_epoch(probes);
    map_filter(probes, probes->skeleton->maps.thread_map, keep_entry);
    map_filter(probes, probes->skeleton->maps.stack_map, keep_stacks);
    probes->needs_sweep = false;
    probes->swept_ns = monotonic_ns();
}

/* Moves one lease from the busiest ring to the emptiest, if they differ by two or more. */
static void rebalance(struct probes *probes)
{
    unsigned busiest = extreme_ring(probes, true);

    if (probes->ring_leases[busiest] <= probes->ring_leases[extreme_ring(probes, false)] + 1)
        return;
    for (int i = probes->lease_end - 1; i >= 0; i--) {
        if (probes->leases[i].owner && probes->shared[i].ring == busiest) {
            join_emptiest_ring(probes, i);
            probes->ring_leases[busiest]--;
            shares_divide_ring(probes, busiest);
            return;
        }
    }
}

void probes_release(struct probes *probes, int lease)
{
    unsigned ring = probes->shared[lease].ring;

    probes->shared[lease].generation = 0;
    probes->shared[lease].wants_stacks = false;
    probes->leases[lease].owner = NULL;
    probes->lease_count--;
    probes->users[probes->shared[lease].user].leases--;
    probes->ring_leases[ring]--;
    shares_divide_ring(probes, ring);
    rebalance(probes);
    update_hooks(probes);
    probes->needs_sweep = true;
    maps_sweep(probes);
    if (!probes->lease_count)
        rings_close(probes);
}

void probes_set_rank(struct probes *probes, int lease, uint32_t rank)
{
    probes->leases[lease].rank = rank;
}

void probes_want_stacks(struct probes *probes, int lease, bool wanted)
{
    probes->shared[lease].wants_stacks = wanted;
}

unsigned probes_ring_of(const struct probes *probes, int lease)
{
    return probes->shared[lease].ring;
}

uint64_t probes_take_lost(struct probes *probes, int lease)
{
    uint64_t lost = __atomic_load_n(&probes->shared[lease].lost, __ATOMIC_RELAXED) -
                    probes->leases[lease].lost_reported;

    probes->leases[lease].lost_reported += lost;
    return lost;
}

static struct probe_owner owner_for(const struct probes *probes, int lease)
{
    return (struct probe_owner){probes->leases[lease].rank, (uint32_t)lease,
                                probes->shared[lease].generation};
}

int probes_follow(struct probes *probes, int lease, pid_t pid)
{
    const struct probe_owner owner = owner_for(probes, lease);
    int result = shares_take_entry(probes, lease);

    if (result)
        return result;
    result = bpf_map_update_elem(MAP_FD(probes, proc_filter_map), &pid, &owner, BPF_ANY);
    advance_epoch(probes);
    return result;
}

/* Truncates the name as Linux does. */
static struct probe_comm comm_of(const char *name)
{
    struct probe_comm comm = {0};

    memcpy(comm.text, name, strnlen(name, sizeof(comm.text) - 1));
    return comm;
}

int probes_follow_kernel_thread(struct probes *probes, int lease, const char *name)
{
    const struct probe_owner owner = owner_for(probes, lease);
    const struct probe_comm comm = comm_of(name);
    int result = bpf_map_update_elem(MAP_FD(probes, kernel_filter_map), &comm, &owner, BPF_ANY);

    advance_epoch(probes);
    return result;
}

void probes_forget_kernel_thread(struct probes *probes, const char *name)
{
    const struct probe_comm comm = comm_of(name);

    bpf_map_delete_elem(MAP_FD(probes, kernel_filter_map), &comm);
    advance_epoch(probes);
}

void *probes_owner_of(const struct probes *probes, pid_t pid)
{
    struct probe_owner owner;

    if (bpf_map_lookup_elem(MAP_FD(probes, proc_filter_map), &pid, &owner) ||
        !lease_is_current(probes, owner.lease, owner.generation))
        return NULL;
    return probes->leases[owner.lease].owner;
}

bool probes_open_span(struct probes *probes, int lease, const struct absent_thread *thread)
{
    struct probe_thread entry;
    bool known = !bpf_map_lookup_elem(MAP_FD(probes, thread_map), &thread->tid, &entry);

    if (known && lease_is_current(probes, (uint32_t)lease, entry.owner.generation) &&
        entry.switch_out.start_ns)
        return false;
    if (!known && shares_take_entry(probes, lease)) {
        __atomic_fetch_add(&probes->shared[lease].lost, 1, __ATOMIC_RELAXED);
        return false;
    }
    entry = (struct probe_thread){
        .owner = owner_for(probes, lease),
        .pid = (uint32_t)thread->pid,
        .switch_out = {.start_ns = (uint64_t)monotonic_ns(),
                       .state = (uint8_t)thread->state,
                       .sleeps_on = thread->on_lock ? SLEEP_ON_FUTEX : SLEEP_ON_OTHER,
                       .comm = comm_of(thread->comm)},
    };
    return !bpf_map_update_elem(MAP_FD(probes, thread_map), &thread->tid, &entry,
                                known ? BPF_EXIST : BPF_NOEXIST);
}

void probes_forget_thread(struct probes *probes, pid_t tid)
{
    bpf_map_delete_elem(MAP_FD(probes, thread_map), &tid);
}
