/* Gathers a collective's device tasks into runs. See collectives.h, and decoder.h for terms. */
#include "decoders/ascend/collectives.h"

#define MAX_LOAD BOUND((size_t)1 << 17, (size_t)16) /* launches plus their HCCL calls */
#define MAX_CALLS (MAX_LOAD / 4)                    /* of one launch */
#define MAX_INFOS BOUND((size_t)1 << 16, 8)
#define MAX_COMMUNICATORS BOUND(4096, 4)
#define MAX_STREAMS BOUND(4096, 4)
/* How many adjoining calls are tried for a track whose time is on their common boundary. */
#define MAX_TIES 4
#define NO_DATA_TYPE 255

/* An HCCL call, and the task that it submitted. */
struct part {
    int64_t begin_ns, end_ns;
    uint32_t stream_id, task_id;
    bool is_master, has_task, has_ended;
};

/* The time from the first start to the last end of a set of tasks. All zeros is an empty set. */
struct extent {
    int64_t start_ns, end_ns;
    uint32_t device_id, stream_id;
    bool is_set, is_master;
};

struct collective {
    struct entry entry;
    struct call launch;
    uint32_t tid;
    bool is_replayed;
    struct collective_info info;
    /* The state of the current run. A collective in a replayed graph runs many times. */
    struct extent ended, running;
    uint64_t seq;
    size_t ended_count;

    size_t first_master, last_master, part_count;
    struct part parts[];
};

struct communicator {
    struct entry entry;
    uint64_t next_seq;
    uint64_t inserted; /* runs that were numbered without a host report, such as replays */
};

/* The collective whose master task ended last on a stream. */
struct last_collective {
    struct entry entry;
    uint64_t correlation_id;
};

static const char *data_type_name(unsigned type)
{
    static const char *const names[] = {
        "INT8",   "INT16", "INT32", "FP16",   "FP32", "INT64", "UINT64",  "UINT8",   "UINT16",
        "UINT32", "FP64",  "BFP16", "INT128", NULL,   "HIF8",  "FP8E4M3", "FP8E5M2", "FP8E8M0",
    };

    return type < COUNT_OF(names) ? names[type] : NULL;
}

static struct collective *find_collective(const struct collectives *all, uint64_t correlation_id)
{
    return table_find(&all->launched, &correlation_id, sizeof(correlation_id));
}

static void remove_collective(struct collectives *all, struct collective *collective)
{
    all->load -= 1 + collective->part_count;
    if (collective->is_replayed)
        all->replayed_load -= 1 + collective->part_count;
    table_remove(&all->launched, collective);
}

/* The extent covers only master tasks, or the other tasks as long as there is no master task. */
static void extend(struct extent *extent, const struct extent *more)
{
    if (!more->is_set || more->is_master < extent->is_master)
        return;
    if (!extent->is_set || more->is_master > extent->is_master) {
        *extent = *more;
    } else {
        extent->start_ns = MIN(extent->start_ns, more->start_ns);
        extent->end_ns = MAX(extent->end_ns, more->end_ns);
    }
}

/*
 * Launches are numbered in the order of the host's reports, so that a lost task shifts no later
 * number. A graph's replay has no launch, and is numbered where the device runs it.
 */
static void assign_info_and_seq(struct collectives *all, struct collective *collective, bool commit)
{
    const struct call *launch = &collective->launch;
    struct report_range info = {0}, order = {0};
    const uint64_t *group = &collective->info.group_hash;

    for (size_t i = 0; i < COUNT_OF(all->infos) && !info.count; i++)
        info = report_index_find(&all->infos[i], collective->tid, launch->begin_ns, launch->end_ns);
    if (info.count)
        collective->info = info.first->collective;
    if (info.count && !collective->is_replayed)
        order = report_index_find(&all->order, *group, info.first->ns, info.first->ns);
    if (table_count(&all->communicators) >= MAX_COMMUNICATORS)
        table_remove(&all->communicators, table_oldest(&all->communicators));
    struct communicator *communicator =
        table_get(&all->communicators, group, sizeof(*group), sizeof(*communicator), SIZE_MAX);
    if (!communicator)
        return;
    collective->seq = order.count ? order.earlier + communicator->inserted : communicator->next_seq;
    if (commit) {
        communicator->inserted += !order.count;
        communicator->next_seq = MAX(communicator->next_seq, collective->seq + 1);
    }
}

static void emit_record(const struct collectives *all, const struct collective *collective,
                        const struct extent *extent, bool unfinished, const struct output *output)
{
    const char *name = dictionary_by_hash(all->dictionary, collective->launch.op_hash);
    activity_t activity = {
        .kind = RANKSCOPE_COMMUNICATION,
        .unfinished = unfinished,
        .start_ns = extent->start_ns,
        .end_ns = extent->end_ns,
        .name = name ? name : "collective",
        .correlation_id = collective->launch.correlation_id,
        .device_id = extent->device_id,
        .stream_id = extent->stream_id,
        .data_type = data_type_name(collective->info.data_type),
        .comm_name = dictionary_by_hash(all->dictionary, collective->info.group_hash),
        .alg_type = dictionary_by_hash(all->dictionary, collective->info.algorithm_hash),
        .count = collective->info.count,
        .seq = collective->seq,
    };

    output_record(output, &activity);
}

static void remove_or_reset(struct collectives *all, struct collective *collective)
{
    if (!collective->is_replayed) {
        remove_collective(all, collective);
        return;
    }
    collective->ended = collective->running = (struct extent){0};
    collective->ended_count = 0;
    for (size_t i = 0; i < collective->part_count; i++)
        collective->parts[i].has_ended = false;
}

/*
 * Emits a run, or a Gap if its first or last master task was lost. Such a run would look short, and
 * a short collective is the sign of the rank that arrived late.
 */
static void emit_run(struct collectives *all, const struct collective *collective)
{
    const struct extent *ended = &collective->ended;

    if (collective->parts[collective->first_master].has_ended &&
        collective->parts[collective->last_master].has_ended)
        emit_record(all, collective, ended, false, all->output);
    else
        output_gap(all->output, "collectives", 1, ended->start_ns, ended->end_ns);
}

static void finish_run(struct collectives *all, struct collective *collective)
{
    emit_run(all, collective);
    remove_or_reset(all, collective);
}

/*
 * Evicts the oldest collectives, but keeps those of replayed graphs while they take at most half of
 * MAX_LOAD. An eviction becomes a Gap only if the collective's tasks arrive later: with the
 * device's log switched off, no task arrives and nothing is lost.
 */
static void make_room(struct collectives *all)
{
    TABLE_EACH(collective, collective, &all->launched) {
        if (all->load <= MAX_LOAD * 5 / 8)
            break;
        if (collective->is_replayed && all->replayed_load <= MAX_LOAD / 2)
            continue;
        if (collective->ended_count)
            emit_run(all, collective);
        else
            all->evicted_id = MAX(all->evicted_id, collective->launch.correlation_id);
        remove_collective(all, collective);
    }
}

static void report_evicted(struct collectives *all, const activity_t *task)
{
    if (task->unfinished || task->correlation_id > all->evicted_id ||
        task->correlation_id == all->gap_id)
        return;
    all->gap_id = task->correlation_id;
    output_gap(all->output, "collectives", 1, task->start_ns, task->end_ns);
}

void collectives_add_call(struct collectives *all, uint32_t tid, int64_t begin_ns, int64_t end_ns,
                          bool is_master)
{
    const struct report report = {.ns = begin_ns, .call = {end_ns, is_master}};

    report_index_add(&all->calls, tid, &report, MAX_CALLS);
}

void collectives_add_info(struct collectives *all, uint32_t tid, int64_t ns,
                          const struct collective_info *info, bool unaging)
{
    const struct report report = {.ns = ns, .collective = *info};

    report_index_add(&all->infos[unaging], tid, &report, MAX_INFOS);
    if (!unaging)
        report_index_add(&all->order, info->group_hash, &report, MAX_INFOS);
}

static void set_parts(struct collective *collective, const struct report *calls)
{
    bool has_master = false;

    for (size_t i = 0; i < collective->part_count; i++)
        has_master |= calls[i].call.is_master;
    collective->first_master = collective->part_count;
    for (size_t i = 0; i < collective->part_count; i++) {
        collective->parts[i] = (struct part){.begin_ns = calls[i].ns,
                                             .end_ns = calls[i].call.end_ns,
                                             .is_master = calls[i].call.is_master || !has_master};
        if (collective->parts[i].is_master) {
            collective->first_master = MIN(collective->first_master, i);
            collective->last_master = i;
        }
    }
}

bool collectives_add_launch(struct collectives *all, uint32_t tid, const struct call *launch)
{
    struct report_range calls =
        report_index_find(&all->calls, tid, launch->begin_ns, launch->end_ns);

    if (!calls.count)
        return false;
    if (all->load + 1 + calls.count > MAX_LOAD)
        make_room(all);
    struct collective *collective =
        table_add(&all->launched, &launch->correlation_id, sizeof(uint64_t),
                  sizeof(*collective) + calls.count * sizeof(struct part));
    if (!collective) {
        output_gap(all->output, "collectives", 1, launch->begin_ns, launch->end_ns);
        return true;
    }
    all->load += 1 + calls.count;
    collective->launch = *launch;
    collective->tid = tid;
    collective->info.data_type = NO_DATA_TYPE;
    collective->part_count = calls.count;
    set_parts(collective, calls.first);
    report_index_remove(&all->calls, &calls);
    return true;
}

static bool is_task_of(const struct part *part, const activity_t *task)
{
    return !part->has_task ||
           (part->stream_id == task->stream_id && part->task_id == task->task_id);
}

/* The HCCL call that encloses `stamp_ns`; of several, the earliest that has no other task. */
static struct part *find_part(struct collective *collective, int64_t stamp_ns,
                              const activity_t *task)
{
    const struct buffer parts = {.data = collective->parts,
                                 .size = collective->part_count * sizeof(struct part)};
    size_t end = BUFFER_COUNT_BELOW(&parts, struct part, begin_ns, stamp_ns + 1);
    struct part *found = NULL;

    for (size_t i = end - MIN(end, MAX_TIES); i < end; i++)
        if (collective->parts[i].end_ns >= stamp_ns && (!found || !is_task_of(found, task)))
            found = &collective->parts[i];
    return found;
}

/* A stream runs its tasks in order, so the previous collective on this task's stream is over. */
static void finish_previous(struct collectives *all, const struct collective *collective,
                            const activity_t *task)
{
    const uint32_t key[] = {task->device_id, task->stream_id};
    struct last_collective *last =
        table_get(&all->streams, key, sizeof(key), sizeof(*last), MAX_STREAMS);
    struct collective *previous = last ? find_collective(all, last->correlation_id) : NULL;

    if (previous && previous != collective && previous->ended.is_master)
        finish_run(all, previous);
    if (last)
        last->correlation_id = collective->launch.correlation_id;
}

static void end_part(struct collectives *all, struct collective *collective, struct part *part,
                     const struct extent *extent, const activity_t *task)
{
    if (!is_task_of(part, task)) {
        if (collective->ended_count)
            extend(&collective->ended, extent);
        return;
    }
    if (part->has_ended && !collective->is_replayed)
        return;
    if (part->has_ended)
        finish_run(all, collective);
    if (!collective->ended_count)
        assign_info_and_seq(all, collective, true);
    if (part->is_master && !collective->ended.is_master)
        finish_previous(all, collective, task);
    extend(&collective->ended, extent);
    part->has_task = part->has_ended = true;
    part->stream_id = task->stream_id;
    part->task_id = task->task_id;
    if (++collective->ended_count == collective->part_count)
        finish_run(all, collective);
}

void collectives_add_task(struct collectives *all, const struct track *track,
                          const activity_t *task)
{
    struct collective *collective = find_collective(all, track->call.correlation_id);
    struct part *part = collective ? find_part(collective, track->stamp_ns, task) : NULL;
    /* Prefer the core times: for an FFTS+ task they cover its subtasks, which do the work. */
    const struct extent extent = {
        .start_ns = task->core_start_ns ? task->core_start_ns : task->start_ns,
        .end_ns = task->core_start_ns ? task->core_end_ns : task->end_ns,
        .device_id = task->device_id,
        .stream_id = task->stream_id,
        .is_set = true,
        .is_master = part && part->is_master,
    };

    if (!collective)
        report_evicted(all, task);
    if (!part)
        return;
    if (track->unaging && !collective->is_replayed) {
        collective->is_replayed = true;
        all->replayed_load += 1 + collective->part_count;
    }
    if (task->unfinished)
        extend(&collective->running, &extent);
    else
        end_part(all, collective, part, &extent, task);
}

/* Whether a run is in progress. After a loss of records, only a running task proves that it is. */
static bool is_open(const struct collectives *all, const struct collective *collective)
{
    int64_t since_ns =
        collective->is_replayed ? collective->ended.start_ns : collective->launch.begin_ns;

    if (collective->running.is_set)
        return true;
    return collective->ended_count && !collective->parts[collective->last_master].has_ended &&
           all->lost_until_ns < since_ns;
}

void collectives_note_loss(struct collectives *all, int64_t until_ns)
{
    all->lost_until_ns = MAX(all->lost_until_ns, until_ns);
}

static void emit_open(struct collectives *all, struct collective *collective,
                      const struct output *output, bool commit)
{
    struct extent extent = collective->ended;

    if (!collective->ended_count)
        assign_info_and_seq(all, collective, commit);
    extend(&extent, &collective->running);
    extent.end_ns = MAX(extent.end_ns, MAX(collective->ended.end_ns, collective->running.end_ns));
    emit_record(all, collective, &extent, true, output);
    collective->running = (struct extent){0};
}

void collectives_each_open(struct collectives *all, const struct output *output)
{
    TABLE_EACH(collective, collective, &all->launched)
        if (is_open(all, collective))
            emit_open(all, collective, output, false);
}

void collectives_finish(struct collectives *all)
{
    TABLE_EACH(collective, collective, &all->launched) {
        if (is_open(all, collective)) {
            emit_open(all, collective, all->output, true);
            remove_or_reset(all, collective);
        } else if (collective->ended_count) {
            finish_run(all, collective);
        }
    }
}

void collectives_free(struct collectives *all)
{
    report_index_free(&all->calls);
    report_index_free(&all->infos[0]);
    report_index_free(&all->infos[1]);
    report_index_free(&all->order);
    table_clear(&all->launched);
    table_clear(&all->communicators);
    table_clear(&all->streams);
}
