/* Reads the 16 rings and turns their events into records. */
#include "bpf/probes_private.h"
#include "proto/record/holders.h"

#include <bpf/bpf.h>
#include <sys/epoll.h>
#include <sys/wait.h>

#define MAX_PENDING_DETAILS 4096
/* A flush fails when it interrupts the hook that fills the batch. */
#define FLUSH_TRIES 8

_Static_assert((int)STATE_STOPPED == (int)RANKSCOPE_STOPPED, "the two enumerations agree");

/* Holders and stacks, which arrive before the off-CPU event that they belong to. */
struct details {
    struct entry entry;
    uint64_t start_ns;
    uint32_t count;
    struct holder_share shares[MAX_HOLDERS];
    struct probe_stacks stacks;
};

struct open_span {
    struct entry entry;
    struct probe_thread thread;
};

static activity_t off_cpu_record(uint32_t pid, uint32_t tid,
                                 const struct probe_switch_out *switch_out)
{
    return (activity_t){
        .kind = RANKSCOPE_OFF_CPU,
        .start_ns = (int64_t)switch_out->start_ns,
        .pid = pid,
        .tid = tid,
        .comm = switch_out->comm.text,
        .state = switch_out->state,
        .on_lock = switch_out->sleeps_on == SLEEP_ON_FUTEX,
        .on_timer = switch_out->sleeps_on == SLEEP_ON_TIMER,
        .nested = switch_out->nested,
        .next_pid = switch_out->next_pid,
        .next_comm = switch_out->next_comm.text,
        .waker_pid = switch_out->waker_pid,
        .waker_tid = switch_out->waker_tid,
        .waker_comm = switch_out->waker_comm.text,
    };
}

static struct details *details_of(struct probes *probes, uint32_t tid, uint64_t start_ns)
{
    /* Details pile up only when their off-CPU events were lost, so the oldest can go. */
    if (table_count(&probes->pending_details) >= MAX_PENDING_DETAILS)
        table_remove(&probes->pending_details, table_oldest(&probes->pending_details));
    struct details *details =
        table_get(&probes->pending_details, &tid, sizeof(tid), sizeof(*details), SIZE_MAX);
    if (details && details->start_ns != start_ns) {
        details->start_ns = start_ns;
        details->count = 0;
    }
    return details;
}

static void on_holders(struct probes *probes, const struct probe_holders *event, size_t size)
{
    size_t count = (size - offsetof(struct probe_holders, holders)) / sizeof(event->holders[0]);
    struct details *details = details_of(probes, event->head.tid, event->start_ns);

    for (size_t i = 0; details && i < count; i++)
        holders_add(details->shares, &details->count, MAX_HOLDERS, event->holders[i].pid,
                    event->holders[i].comm.text, event->holders[i].held_ns);
}

static void on_stacks(struct probes *probes, const struct probe_stacks *event)
{
    struct details *details = details_of(probes, event->head.tid, event->start_ns);

    if (details)
        details->stacks = *event;
}

/* Scales shares down to the run delay, which merged slices and throttled time may exceed. */
static void scale_shares(struct holder_share *shares, uint32_t count, uint64_t run_delay_ns)
{
    uint64_t total_ns = 0;

    for (uint32_t i = 0; i < count; i++)
        total_ns += shares[i].held_ns;
    for (uint32_t i = 0; total_ns > run_delay_ns && i < count; i++)
        shares[i].held_ns =
            (uint64_t)((unsigned __int128)shares[i].held_ns * run_delay_ns / total_ns);
}

static void on_off_cpu(struct probes *probes, void *owner, const struct probe_off_cpu *event)
{
    const uint32_t *tid = &event->head.tid;
    struct details *pending = table_find(&probes->pending_details, tid, sizeof(*tid));
    struct open_span *open = table_find(&probes->open, tid, sizeof(*tid));
    activity_t activity = off_cpu_record(event->head.pid, *tid, &event->switch_out);
    struct rankscope_holder list[MAX_HOLDERS];
    struct holder_share only, *shares = &only;
    uint32_t count = 0;

    if (open && open->thread.switch_out.start_ns <= event->switch_out.start_ns)
        table_remove(&probes->open, open);
    activity.end_ns = (int64_t)event->end_ns;
    activity.run_delay_ns = event->run_delay_ns;
    activity.lead_ns = event->lead_ns;
    activity.throttled_ns = event->throttled_ns;
    activity.cpu = event->cpu;
    if (pending && pending->start_ns == event->switch_out.start_ns) {
        shares = pending->shares;
        count = pending->count;
    }
    holders_add(shares, &count, shares == &only ? 1 : MAX_HOLDERS, event->last_holder.pid,
                event->last_holder.comm.text, event->last_holder.held_ns);
    scale_shares(shares, count, event->run_delay_ns);
    holders_attach(shares, count, list, &activity);
    if (pending && pending->stacks.start_ns == event->switch_out.start_ns)
        probes->options.name_stacks(probes->options.stacks_context, owner, &pending->stacks,
                                    &activity);
    probes->options.on_activity(owner, &activity);
    if (pending)
        table_remove(&probes->pending_details, pending);
}

static void on_stall(struct probes *probes, void *owner, const struct probe_stall *event)
{
    static const uint32_t kinds[] = {
        [PROBE_PAGE_FAULT] = RANKSCOPE_PAGE_FAULT,
        [PROBE_SWAP] = RANKSCOPE_SWAP,
        [PROBE_COMPACTION] = RANKSCOPE_COMPACTION,
        [PROBE_RECLAIM] = RANKSCOPE_RECLAIM,
        [PROBE_IRQ] = RANKSCOPE_IRQ,
    };
    const activity_t activity = {
        .kind = kinds[event->head.type],
        .start_ns = (int64_t)event->start_ns,
        .end_ns = (int64_t)MAX(event->start_ns, event->end_ns),
        .pid = event->head.pid,
        .tid = event->head.tid,
        .comm = event->comm.text,
        .own_ns = event->own_ns,
    };

    probes->options.on_activity(owner, &activity);
}

static void on_batch(struct probes *probes, void *owner, const struct probe_batch *batch,
                     size_t size)
{
    size_t count = (size - offsetof(struct probe_batch, stalls)) / sizeof(batch->stalls[0]);
    struct probe_stall event = {.head = batch->head, .comm = batch->comm};

    for (const struct probe_short_stall *stall = batch->stalls; count--; stall++) {
        event.head.type = (uint16_t)stall->type;
        event.start_ns = stall->start_ns;
        event.end_ns = stall->start_ns + stall->length_ns;
        event.own_ns = stall->own_ns;
        on_stall(probes, owner, &event);
    }
}

static void on_lifecycle(struct probes *probes, void *owner, const struct probe_lifecycle *event)
{
    const activity_t activity = {
        .kind = RANKSCOPE_EXIT,
        .start_ns = (int64_t)event->at_ns,
        .end_ns = (int64_t)event->at_ns,
        .pid = event->head.pid,
        .comm = event->comm.text,
        .status = WIFEXITED(event->value) ? WEXITSTATUS(event->value) : 0,
        .signal = WIFSIGNALED(event->value) ? WTERMSIG(event->value) : 0,
        .oom_killed = event->oom_killed,
    };

    if (event->head.type == PROBE_EXIT)
        probes->options.on_activity(owner, &activity);
    else if (event->head.type == PROBE_SETUID)
        probes->options.on_setuid(owner, (pid_t)event->head.pid);
    else
        probes->options.on_thread_id(owner, (pid_t)event->head.pid, (pid_t)event->head.tid,
                                     (pid_t)event->value);
}

static int on_event(void *context, void *data, size_t size)
{
    struct probes *probes = context;
    const struct probe_head *head = data;
    struct lease *lease = &probes->leases[head->lease];

    lease->consumed += PROBE_COST(size);
    /* An event from the lease's previous owner must not be attributed to this one. */
    if (!lease->owner || head->generation != probes->shared[head->lease].generation)
        return 0;
    if (head->type == PROBE_OFF_CPU)
        on_off_cpu(probes, lease->owner, data);
    else if (head->type <= PROBE_IRQ)
        on_stall(probes, lease->owner, data);
    else if (head->type == PROBE_BATCH)
        on_batch(probes, lease->owner, data, size);
    else if (head->type == PROBE_HOLDERS)
        on_holders(probes, data, size);
    else if (head->type == PROBE_STACKS)
        on_stacks(probes, data);
    else
        on_lifecycle(probes, lease->owner, data);
    return 0;
}

int rings_open(struct probes *probes, error_text *error)
{
    const struct bpf_map *first = probes->skeleton->maps.osprobe_map_0, *map = NULL;
    struct epoll_event edge = {.events = EPOLLIN | EPOLLET};

    probes->reader = ring_buffer__new(bpf_map__fd(first), on_event, probes, NULL);
    int result = probes->reader ? 0 : -errno;
    while (!result && (map = bpf_object__next_map(probes->skeleton->obj, map)))
        if (map != first && bpf_map__type(map) == BPF_MAP_TYPE_RINGBUF)
            result = ring_buffer__add(probes->reader, bpf_map__fd(map), on_event, probes);
    if (!result)
        result =
            epoll_ctl(probes->wake_fd, EPOLL_CTL_ADD, ring_buffer__epoll_fd(probes->reader), &edge);
    if (result) {
        result = fail_errno(error, "cannot map the kernel's rings");
        rings_close(probes);
    }
    return result;
}

void rings_close(struct probes *probes)
{
    ring_buffer__free(probes->reader);
    probes->reader = NULL;
    table_clear(&probes->pending_details);
    table_clear(&probes->open);
}

int probes_wake_fd(const struct probes *probes)
{
    return probes->wake_fd;
}

static bool list_if_open(struct probes *probes, const void *tid, const void *value)
{
    const struct probe_thread *thread = value;
    struct open_span *open = NULL;

    if (thread->switch_out.start_ns)
        open = table_get(&probes->open, tid, sizeof(uint32_t), sizeof(*open), SIZE_MAX);
    if (open)
        open->thread = *thread;
    return true;
}

void probes_flush(const struct probes *probes, int lease)
{
    int cpus = libbpf_num_possible_cpus();
    int flush_fd = bpf_program__fd(probes->skeleton->progs.rs_flush);
    struct probe_running *running = calloc((size_t)cpus, sizeof(*running));
    bool is_known =
        running && !bpf_map_lookup_elem(MAP_FD(probes, running_map), &(uint32_t){0}, running);

    for (int cpu = 0; cpu < cpus; cpu++) {
        LIBBPF_OPTS(bpf_test_run_opts, run, .flags = BPF_F_TEST_RUN_ON_CPU, .cpu = (uint32_t)cpu);

        if (is_known && (!running[cpu].batched || running[cpu].batch.head.lease != lease))
            continue;
        for (int tries = FLUSH_TRIES; tries && !run.retval; tries--)
            if (bpf_prog_test_run_opts(flush_fd, &run))
                break;
    }
    free(running);
}

void probes_consume(struct probes *probes, bool list_open)
{
    if (!probes->reader)
        return;
    maps_sweep(probes);
    shares_recount_entries(probes);
    table_clear(&probes->open);
    /* List before reading the rings, so that the event of a span that ends meanwhile unlists it. */
    if (list_open) {
        map_filter(probes, probes->skeleton->maps.thread_map, list_if_open);
        probes->open_at_ns = monotonic_ns();
    }
    epoll_wait(probes->wake_fd, &(struct epoll_event){0}, 1, 0);
    ring_buffer__consume(probes->reader);
    /* Budgets refill only now, so that a busy writer cannot keep ring_buffer__consume() going. */
    for (int i = 0; i < probes->lease_end; i++) {
        __atomic_store_n(&probes->shared[i].consumed, probes->leases[i].consumed, __ATOMIC_RELAXED);
        __atomic_store_n(&probes->shared[i].woken, 0, __ATOMIC_RELEASE);
    }
}

static void name_open_stacks(const struct probes *probes, int lease, activity_t *span)
{
    struct probe_stacks stacks;
    bool taken = !bpf_map_lookup_elem(MAP_FD(probes, stack_map), &span->tid, &stacks) &&
                 (int64_t)stacks.start_ns == span->start_ns;

    probes->options.name_stacks(probes->options.stacks_context, probes->leases[lease].owner,
                                taken ? &stacks : NULL, span);
}

void probes_each_open(const struct probes *probes, int lease, activity_sink sink, void *context)
{
    TABLE_EACH(open_span, open, &probes->open) {
        const struct probe_thread *thread = &open->thread;

        if (thread->owner.generation != probes->shared[lease].generation)
            continue;
        activity_t activity =
            off_cpu_record(thread->pid, *(const uint32_t *)table_key(open), &thread->switch_out);
        activity.unfinished = true;
        activity.nested = false; /* the stall around it has no record yet */
        activity.end_ns = MAX(probes->open_at_ns, activity.start_ns);
        activity.cpu = thread->cpu;
        if (thread->runnable_ns && (int64_t)thread->runnable_ns < activity.end_ns)
            activity.run_delay_ns = (uint64_t)activity.end_ns - thread->runnable_ns;
        if (probes->shared[lease].wants_stacks &&
            activity.end_ns - activity.start_ns >= probes->settings.stacks_from_ns)
            name_open_stacks(probes, lease, &activity);
        sink(context, &activity);
    }
}
