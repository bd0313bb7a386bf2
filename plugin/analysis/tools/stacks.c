/* The tool `stacks`: the time that samples of Python's stacks stand for, as folded stacks. */
#include "plugin/analysis/tool_output.h"
#include "plugin/analysis/tool_table.h"
#include "proto/util/table.h"

/* Past this, what has been gathered is printed and forgotten. A flame graph adds up repeats. */
#define MAX_STACK_BYTES (8 * MIB)
#define MAX_LINE_BYTES (10 * KIB)

struct stack {
    struct entry entry; /* by its line */
    uint64_t total_ns;
};

struct rank {
    struct table stacks;
    size_t stack_bytes;
    bool has_output;
};

static int print_stacks(struct rankscope_shard *shard)
{
    struct rank *rank = shard->state;
    char printable[4 * MAX_LINE_BYTES];

    TABLE_EACH(stack, stack, &rank->stacks) {
        text_printable(printable, sizeof(printable), table_key(stack));
        rank->has_output = true;
        tool_print_folded(shard, "stacks", printable, stack->total_ns);
    }
    table_clear(&rank->stacks);
    rank->stack_bytes = 0;
    return 0;
}

static error_text as_frame(const char *text)
{
    error_text frame;

    error_format(&frame, "%.200s", text);
    for (char *at = frame.text; (at = strchr(at, ';'));)
        *at = ':';
    return frame;
}

static int record(struct rankscope_shard *shard, const struct rankscope_trainer *trainer,
                  const activity_t *sample)
{
    struct rank *rank = shard->state;
    char root[32], line[MAX_LINE_BYTES];

    snprintf(root, sizeof(root), "rank %u", trainer->rank);
    snprintf(line, sizeof(line), "%s;%s%s (%u);%s%s%s",
             as_frame(shard->analysis->job_count > 1 ? shard->label : root).text,
             sample->pid == trainer->pid ? "" : "worker ",
             as_frame(*sample->comm ? sample->comm : "thread").text, sample->tid,
             sample->user_stack, *sample->wait_kind ? ";" : "", as_frame(sample->wait_kind).text);
    struct stack *stack = table_get(&rank->stacks, line, strlen(line), sizeof(*stack), SIZE_MAX);
    if (!stack)
        return -ENOMEM;
    rank->stack_bytes += stack->total_ns ? 0 : sizeof(*stack) + strlen(line);
    stack->total_ns += (uint64_t)sample_weight_ns(sample);
    return rank->stack_bytes >= MAX_STACK_BYTES ? print_stacks(shard) : 0;
}

static int shard_merge(struct rankscope_shard *shard)
{
    *(bool *)shard->analysis->state |= ((struct rank *)shard->state)->has_output;
    return 0;
}

static void shard_free(struct rankscope_shard *shard)
{
    table_clear(&((struct rank *)shard->state)->stacks);
}

static int end(struct rankscope_analysis *analysis, FILE *out)
{
    if (!*(bool *)analysis->state)
        analysis->note(analysis, "the trace has no samples of stacks");
    return 0;
}

const struct rankscope_tool stacks_tool = {
    .size = sizeof(struct rankscope_tool),
    .name = "stacks",
    .kinds = KIND_BIT(RANKSCOPE_SAMPLE),
    .state_size = sizeof(bool),
    .shard_state_size = sizeof(struct rank),
    .record = record,
    .shard_end = print_stacks,
    .shard_merge = shard_merge,
    .shard_free = shard_free,
    .end = end,
};
