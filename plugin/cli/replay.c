/* rankscope replay: acts as a trainer, and sends a capture's raw buffers through the agent. */
#include "plugin/cli/common/cli.h"
#include "plugin/import/ascend/capture.h"

#include <rankscope/agent.h>
#include <string.h>
#include <sys/wait.h>

#define TIMEOUT_MS 10000
/* Far less than the agent's ring holds. The agent drops what does not fit, so a replay waits. */
#define BYTES_BETWEEN_FLUSHES MIB

struct replay {
    struct capture_set set;
    size_t unflushed_bytes;
    error_text error;
};

static int flush(struct replay *replay)
{
    int result = rankscope_flush(TIMEOUT_MS);

    replay->unflushed_bytes = 0;
    if (result)
        error_format(&replay->error, "the monitor has stopped reading; see whether it still runs");
    return result;
}

static int check_sent(struct replay *replay, int result)
{
    if (result)
        error_format(&replay->error, "the agent refused a buffer: %s", strerror(-result));
    return result;
}

static int on_clock(void *replay, const struct rankscope_clock *clock)
{
    return check_sent(replay, rankscope_device_clock(clock));
}

static int on_bytes(void *context, uint32_t channel, uint32_t device_id, const void *data,
                    size_t size)
{
    struct replay *replay = context;
    int result = check_sent(replay, rankscope_device_buffer(channel, device_id, data, size));

    replay->unflushed_bytes += size + 16; /* plus an allowance for the ring's overhead */
    return !result && replay->unflushed_bytes >= BYTES_BETWEEN_FLUSHES ? flush(replay) : result;
}

/* The agent counts a group that it refuses in a Gap. */
static void on_group(void *context, const activity_t *group)
{
    rankscope_group(group->comm_name, group->ranks, group->rank_count, group->description);
}

static void on_progress(void *context, uint64_t done, uint64_t total)
{
    cli_progress_bytes(NULL, "replaying", done, total);
}

static void replay_trainer(struct replay *replay, const struct capture_sink *sink,
                           const struct capture *capture, const struct capture *end)
{
    const struct rankscope_identity identity = {
        .size = sizeof(identity),
        .given = RANKSCOPE_GIVEN_RANK | RANKSCOPE_GIVEN_ATTEMPT | RANKSCOPE_GIVEN_LOCAL_RANK |
                 RANKSCOPE_GIVEN_WORLD_SIZE,
        .rank = capture->identity.rank,
        .attempt = capture->identity.attempt,
        .local_rank = capture->identity.local_rank,
        .world_size = capture->identity.world_size,
        .timeout_ms = TIMEOUT_MS,
    };
    error_text *error = &replay->error;

    cli_check(rankscope_register(&identity, error), error);
    for (; capture < end; capture++)
        cli_check(capture_read(&replay->set, capture, sink, error), error);
    cli_check(flush(replay), error);
    cli_progress_end();
}

/* A process can register only one trainer. The child prints its own errors. */
static void replay_in_child(struct replay *replay, const struct capture_sink *sink,
                            const struct capture *capture, const struct capture *end)
{
    pid_t child = fork();
    int status;

    if (!child) {
        replay_trainer(replay, sink, capture, end);
        exit(0);
    }
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
        cli_die("cannot start a process for %s: %s", capture->name, strerror(errno));
    if (WIFSIGNALED(status))
        cli_die("the replay of %s ended with signal %d", capture->name, WTERMSIG(status));
    if (WEXITSTATUS(status))
        exit(EXIT_ERROR);
    for (; capture < end; capture++)
        replay->set.done_bytes += capture->bytes;
}

static int replay_captures(struct command_line *line)
{
    struct replay replay = {0};
    const struct capture_sink sink = {on_clock, on_bytes, cli_note, on_progress, &replay, on_group};
    char **operands = cli_parse(line, 1, 1, NULL, NULL);

    cli_check(capture_set_find(&replay.set, operands[0], &sink, &replay.error), &replay.error);
    const struct capture *captures = replay.set.captures.data;
    size_t count = BUFFER_COUNT(&replay.set.captures, struct capture);
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && captures[end].continues;)
            end++;
        if (end - first == count)
            replay_trainer(&replay, &sink, captures, captures + end);
        else
            replay_in_child(&replay, &sink, captures + first, captures + end);
    }
    capture_set_free(&replay.set);
    return 0;
}

const struct command replay_command = {
    .name = "replay",
    .arguments = "CAPTURE",
    .summary = "Act as a trainer, and send an Ascend capture to the monitor.\v"
               "The records keep the capture's times. Several ranks are sent one after another.",
    .run = replay_captures,
};
