/*
 * Measures the decoders alone, on one thread: `decoders [MEGABYTES [LOAD]]`. Each load is run at
 * that size (100 by default) and at ten times it, and fails if what comes out is not what went in.
 */
#include "decoders/ascend/decoder.h"
#include "proto/util/text.h"
#include "tests/support/ascend.h"

#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define STREAMS 4 /* each with a thread of its own */
#define OPS 500
#define TASK_TICKS 700 /* of the host's 100 MHz: the pace of a real PyTorch job */
#define ROUND_TASKS 256
#define PIECE_BYTES 16000

enum {
    CALLS,
    TRACKS,
    DEVICE,
    LOGS
};

struct load {
    const char *name;
    uint32_t channel;     /* the device's */
    bool with_host;       /* else the tasks come unnamed */
    uint64_t queue_tasks; /* how far the device's log is behind the host's */
    uint64_t tick_tasks;  /* how many there are to a tick of the monitor; 0 for a capture */
};

static const struct load loads[] = {
    {"capture", RANKSCOPE_CHANNEL_STARS, true, 40000, 0},
    {"live", RANKSCOPE_CHANNEL_STARS, true, 8192, 14336},
    {"stars", RANKSCOPE_CHANNEL_STARS, false, 0, 0},
    {"hwts", RANKSCOPE_CHANNEL_HWTS, false, 0, 0},
};

struct run {
    const struct load *load;
    struct decoder *decoder;
    struct log logs[LOGS];
    char ops[OPS][16];
    uint64_t bytes, records, calls_in, calls_out, tasks_out, wrong;
    int64_t cpu_ns;
};

/* Tasks are numbered from 0, and all else follows from the number. */
static unsigned stream_of(uint64_t task)
{
    return task % STREAMS;
}

static unsigned id_of(uint64_t task)
{
    return task / STREAMS % 65536;
}

static unsigned op_of(uint64_t task)
{
    return task * 7919 % OPS;
}

static bool is_event(uint64_t task)
{
    return task % 71 == 70;
}

static uint64_t hash_of(uint64_t op)
{
    return (op + 1) * UINT64_C(0x9e3779b97f4a7c15);
}

static void add_call(struct run *run, uint64_t task, unsigned level, unsigned type, unsigned begin,
                     unsigned end)
{
    uint64_t now = (task + 1) * TASK_TICKS;

    put(add_api(&run->logs[CALLS], level, type, now + begin, now + end, hash_of(op_of(task))), 8, 4,
        100 + stream_of(task));
    run->calls_in++;
}

/* As in a real capture: four calls to a kernel, which is launched inside three of them. */
static void submit(struct run *run, uint64_t task)
{
    if (!is_event(task)) {
        add_call(run, task, 20000, 1, 40, 80);
        add_call(run, task, 20000, 2, 170, 480);
        add_call(run, task, 10000, 5, 110, 500);
    }
    add_call(run, task, 20000, 3, 0, 540);
    put(add_track(&run->logs[TRACKS], stream_of(task), id_of(task), is_event(task) ? 2 : 66,
                  (task + 1) * TASK_TICKS + 300, is_event(task) ? 0 : hash_of(OPS + op_of(task))),
        8, 4, 100 + stream_of(task));
}

static void log_edge(struct run *run, unsigned type, uint64_t task, uint64_t ticks)
{
    if (run->load->channel == RANKSCOPE_CHANNEL_HWTS)
        add_hwts(&run->logs[DEVICE], type, stream_of(task), id_of(task), ticks);
    else
        add_stars(&run->logs[DEVICE], type, 0, stream_of(task), id_of(task), ticks);
}

/* One task on each stream, side by side. One in eight has a subtask. */
static void execute(struct run *run, uint64_t first)
{
    uint64_t now = (first + run->load->queue_tasks + STREAMS) * TASK_TICKS / 2;

    for (uint64_t task = first; task < first + STREAMS; task++)
        log_edge(run, 0, task, now++);
    if (run->load->channel == RANKSCOPE_CHANNEL_STARS && first % 8 == 0) {
        log_edge(run, 34, first, now + 50);
        log_edge(run, 35, first, now + 250);
    }
    for (uint64_t task = first; task < first + STREAMS; task++)
        log_edge(run, 1, task, 300 + now++);
}

static void check(void *context, const activity_t *activity)
{
    struct run *run = context;
    uint64_t task = run->tasks_out;

    if (activity->kind == RANKSCOPE_API) {
        run->calls_out++;
        return;
    }
    run->tasks_out++;
    if (activity->stream_id != stream_of(task) || activity->task_id != id_of(task))
        run->wrong++;
    else if (!run->load->with_host || is_event(task))
        run->wrong += activity->kind != RANKSCOPE_DEVICE_TASK;
    else
        run->wrong += activity->kind != RANKSCOPE_KERNEL || !activity->correlation_id ||
                      strcmp(activity->name, run->ops[op_of(task)]) != 0;
}

static void define_names(struct run *run)
{
    feed_text(run->decoder, RANKSCOPE_CHANNEL_TYPE_NAMES,
              "20000_1:aclrtGetStreamAttribute\n20000_2:aclrtLaunchKernel\n20000_3:aclnnRelu\n"
              "10000_5:launch\n5000_2:EVENT_RECORD\n5000_66:KERNEL_AIVEC\n");
    for (unsigned op = 0; op < OPS; op++) {
        char lines[128];

        snprintf(run->ops[op], sizeof(run->ops[op]), "aclnnOp%u", op);
        snprintf(lines, sizeof(lines), "%llu:%s\n%llu:Kernel_%u\n", (unsigned long long)hash_of(op),
                 run->ops[op], (unsigned long long)hash_of(OPS + op), op);
        feed_text(run->decoder, RANKSCOPE_CHANNEL_HASH_NAMES, lines);
    }
}

static void feed(struct run *run, bool tick, bool last)
{
    const uint32_t channels[] = {RANKSCOPE_CHANNEL_API, RANKSCOPE_CHANNEL_COMPACT,
                                 run->load->channel};
    int64_t began_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);

    for (size_t i = 0; i < LOGS; i++) {
        struct buffer *bytes = &run->logs[i].bytes;

        for (size_t at = 0; at < bytes->size; at += PIECE_BYTES)
            decoder_feed(run->decoder, channels[i], 0, (char *)bytes->data + at,
                         MIN(PIECE_BYTES, bytes->size - at));
        run->bytes += bytes->size;
        run->records += bytes->size / (i == CALLS ? 40 : 64);
        bytes->size = 0;
    }
    if (tick)
        decoder_tick(run->decoder);
    if (last)
        decoder_finish(run->decoder);
    run->cpu_ns += clock_ns(CLOCK_THREAD_CPUTIME_ID) - began_ns;
}

/* Returns the CPU time, or 0 if the output was wrong. */
static int64_t measure(const struct load *load, uint64_t megabytes)
{
    struct run run = {.load = load, .decoder = decoder_new(check, &run)};
    struct rankscope_clock clock = {.frequency_hz = 49999001, .unix_ns = EPOCH_NS};
    uint64_t submitted = 0, executed = 0;
    struct rusage usage;

    decoder_set_clock(run.decoder, &clock);
    clock.device_id = RANKSCOPE_HOST_CLOCK;
    clock.frequency_hz = 99998002;
    decoder_set_clock(run.decoder, &clock);
    define_names(&run);
    for (bool more = true; more || executed < submitted;) {
        more = run.bytes < megabytes * 1000000;
        for (unsigned i = 0; more && i < ROUND_TASKS; i++, submitted++)
            if (load->with_host)
                submit(&run, submitted);
        for (unsigned i = 0;
             i < ROUND_TASKS && executed + (more ? load->queue_tasks : 0) < submitted;
             i += STREAMS, executed += STREAMS)
            execute(&run, executed);
        feed(&run, load->tick_tasks && executed % load->tick_tasks == 0, false);
    }
    feed(&run, false, true);
    decoder_free(run.decoder);
    for (size_t i = 0; i < LOGS; i++)
        buffer_free(&run.logs[i].bytes);

    getrusage(RUSAGE_SELF, &usage);
    printf("%-8s %6.0f MB %7.1f M records/s %6.1f MiB at most", load->name, (double)run.bytes / 1e6,
           (double)run.records * 1e3 / (double)run.cpu_ns, (double)usage.ru_maxrss / 1024);
    if (!run.wrong && run.tasks_out == submitted && run.calls_out == run.calls_in)
        return run.cpu_ns;
    printf(": WRONG, with %llu tasks amiss, %lld missing, and %lld calls missing",
           (unsigned long long)run.wrong, (long long)(submitted - run.tasks_out),
           (long long)(run.calls_in - run.calls_out));
    return 0;
}

static int compare_sizes(const struct load *load, uint64_t megabytes)
{
    int64_t small_ns = measure(load, megabytes), large_ns;

    putchar('\n');
    large_ns = measure(load, 10 * megabytes);
    if (small_ns && large_ns)
        printf(", %.1f times as long", (double)large_ns / (double)small_ns);
    putchar('\n');
    return !small_ns || !large_ns;
}

int main(int argc, char **argv)
{
    uint64_t megabytes = 100;
    int failed = 0, ran = 0;

    if (argc > 1 && !text_to_number(argv[1], 1000000, &megabytes))
        megabytes = 0;
    for (size_t i = 0; megabytes && i < COUNT_OF(loads); i++) {
        int status = 1;
        pid_t child;

        if (argc > 2 && strcmp(argv[2], loads[i].name) != 0)
            continue;
        /* A process for each, so that the peak of memory is its own. */
        child = fork();
        if (!child)
            return compare_sizes(&loads[i], megabytes);
        if (child > 0)
            waitpid(child, &status, 0);
        failed |= status != 0;
        ran++;
    }
    if (!ran)
        fputs("usage: decoders [MEGABYTES [capture|live|stars|hwts]]\n", stderr);
    return ran ? failed : 2;
}
