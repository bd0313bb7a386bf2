/* The tool `offcpu`: the time that threads spent off their CPUs, as folded stacks. */
#include "plugin/analysis/ledger.h"
#include "plugin/analysis/tool_output.h"
#include "plugin/analysis/tool_table.h"
#include "proto/util/table.h"

/*
 * Past either limit, what has been gathered is printed and forgotten. A flame graph adds up lines
 * that repeat, so nothing is lost.
 */
#define MAX_STACK_BYTES (8 * MIB)
#define MAX_THREADS 16384

/* Its key is a tid. A Sum does not name its thread, so the name comes from other records. */
struct thread {
    struct entry entry;
    char comm[64];
};

/* Its key is a tid, then the frames below the thread, each after a semicolon. */
struct stack {
    struct entry entry;
    uint64_t total_ns;
};

struct rank {
    struct table threads, stacks;
    struct buffer key;
    size_t stack_bytes;
    bool has_output;
};

/* Appends `text` as one frame. With `is_stack`, it is several frames, separated by semicolons. */
static bool append_frames(struct buffer *out, const char *text, bool is_stack, const char *suffix)
{
    while (text && *text) {
        size_t length = is_stack ? strcspn(text, ";") : strlen(text);
        char raw[1024], safe[2048];

        snprintf(raw, sizeof(raw), "%.*s", (int)MIN(length, sizeof(raw)), text);
        for (char *at = text_printable(safe, sizeof(safe), raw); (at = strchr(at, ';'));)
            *at = ':';
        if (length && (!buffer_append(out, ";", 1) || !buffer_append(out, safe, strlen(safe)) ||
                       !buffer_append(out, suffix, strlen(suffix))))
            return false;
        text += length + (text[length] == ';');
    }
    return true;
}

static bool build_line(const struct rankscope_shard *shard, const struct stack *stack,
                       struct buffer *line)
{
    const struct rank *rank = shard->state;
    const struct thread *thread = table_find(&rank->threads, table_key(stack), sizeof(uint32_t));
    const char *frames = (const char *)table_key(stack) + sizeof(uint32_t);
    char root[32], name[128];
    uint32_t tid;

    memcpy(&tid, table_key(stack), sizeof(tid));
    snprintf(root, sizeof(root), "rank %u", shard->trainer->rank);
    snprintf(name, sizeof(name), "%s (%u)", thread ? thread->comm : "thread", tid);
    line->size = 0;
    return append_frames(line, shard->analysis->job_count > 1 ? shard->label : root, false, "") &&
           append_frames(line, name, false, "") && buffer_append(line, frames, strlen(frames) + 1);
}

static int print_stacks(struct rankscope_shard *shard)
{
    struct rank *rank = shard->state;

    TABLE_EACH(stack, stack, &rank->stacks) {
        if (!build_line(shard, stack, &rank->key))
            return -ENOMEM;
        const char *folded = (const char *)rank->key.data + 1;
        rank->has_output = true;
        tool_print_folded(shard, "offcpu", folded, stack->total_ns);
    }
    table_clear(&rank->stacks);
    rank->stack_bytes = 0;
    return 0;
}

/* Adds `ns` to the stack in `rank->key`, with the state as one more frame. Restores the key. */
static inline bool add_phase(struct rank *rank, const char *state, int64_t ns)
{
    struct buffer *key = &rank->key;
    size_t size = key->size, state_size = strlen(state) + 1;

    if (!ns)
        return true;
    char *end = buffer_grow(key, 1 + state_size);
    if (!end)
        return false;
    *end = ';';
    memcpy(end + 1, state, state_size);
    key->size--;
    struct stack *stack = table_get(&rank->stacks, key->data, key->size, sizeof(*stack), SIZE_MAX);
    if (!stack)
        return false;
    rank->stack_bytes += stack->total_ns ? 0 : sizeof(*stack) + key->size;
    stack->total_ns += (uint64_t)ns;
    key->size = size;
    return true;
}

static const char *state_of(const activity_t *activity)
{
    if (activity->state == RANKSCOPE_PREEMPTED)
        return "runnable";
    return activity->on_lock ? "futex" : thread_state_name(activity->state);
}

static int flush_if_full(struct rankscope_shard *shard)
{
    struct rank *rank = shard->state;
    bool has_many_threads = table_count(&rank->threads) >= MAX_THREADS;
    int result = has_many_threads || rank->stack_bytes >= MAX_STACK_BYTES ? print_stacks(shard) : 0;

    if (has_many_threads)
        table_clear(&rank->threads);
    return result;
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    const uint32_t *tid = &activity->tid;
    struct rank *rank = shard->state;
    int result = flush_if_full(shard);

    if (result)
        return result;
    if (activity->comm && *activity->comm) {
        struct thread *thread = table_find(&rank->threads, tid, sizeof(*tid));

        if (!thread)
            thread = table_add(&rank->threads, tid, sizeof(*tid), sizeof(*thread));
        if (!thread)
            return -ENOMEM;
        if (strcmp(thread->comm, activity->comm) != 0)
            text_repair(thread->comm, sizeof(thread->comm), activity->comm);
    }
    if ((activity->kind == RANKSCOPE_SUM ? activity->of : activity->kind) != RANKSCOPE_OFF_CPU)
        return 0;
    struct off_cpu_phases phases = off_cpu_phases_of(activity);
    rank->key.size = 0;
    if (!buffer_append(&rank->key, tid, sizeof(*tid)) ||
        !append_frames(&rank->key, activity->user_stack, true, "") ||
        !append_frames(&rank->key, activity->kernel_stack, true, "_[k]"))
        return -ENOMEM;
    if (!add_phase(rank, state_of(activity), phases.blocked_ns) ||
        !add_phase(rank, "throttled", phases.throttled_ns) ||
        !add_phase(rank, "runnable", phases.run_delay_ns))
        return -ENOMEM;
    return 0;
}

static int shard_merge(struct rankscope_shard *shard)
{
    *(bool *)shard->analysis->state |= ((struct rank *)shard->state)->has_output;
    return 0;
}

static void shard_free(struct rankscope_shard *shard)
{
    struct rank *rank = shard->state;

    table_clear(&rank->threads);
    table_clear(&rank->stacks);
    buffer_free(&rank->key);
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    if (!*(bool *)analysis->state)
        analysis->note(analysis, "the trace has no off-CPU spans; see `rankscope doctor`");
    return 0;
}

const struct rankscope_tool offcpu_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "offcpu",
    .kinds = SCHEDULER_KINDS | MEMORY_KINDS | KIND_BIT(RANKSCOPE_SUM),
    .state_size = sizeof(bool),
    .shard_state_size = sizeof(struct rank),
    .record = record,
    .shard_end = print_stacks,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
    .end = end,
};
