/* A trainer in C: `trainer THREADS RANGES`. Each thread makes that many ranges, and a raw fork one.
 */
#include <pthread.h>
#include <rankscope/agent.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static long ranges;

static void *work(void *unused)
{
    for (long i = 0; i < ranges; i++)
        rankscope_end(rankscope_range_begin("work", "c"));
    return NULL;
}

static void send_as_this_and_an_earlier_release(void)
{
    struct rankscope_collective send = {
        .size = sizeof(send), .name = "send", .comm_name = "pp", .peer = 0, .has_peer = true};

    rankscope_group("pp", (const uint32_t[]){0, 4}, 2, NULL);
    rankscope_end(rankscope_collective_begin(&send));
    send.size = offsetof(struct rankscope_collective, peer);
    memset(send.unused, 0xff, sizeof(send.unused));
    rankscope_end(rankscope_collective_begin(&send));
}

static void use_each_call(void)
{
    const struct rankscope_collective collective = {
        .size = sizeof(collective),
        .name = "all_gather",
        .data_type = "FP16",
        .comm_name = "tp",
        .alg_type = "RING",
        .count = 512,
        .correlation_id = 78,
        .device_id = 2,
        .stream_id = 9,
    };
    rankscope_span outer = rankscope_range_begin("outer", NULL);
    rankscope_span call = rankscope_api_begin("launch", 77);
    /* No fork handler runs, and the agent's thread does not exist yet in the child's eyes. */
    pid_t child = (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);

    if (!child) {
        rankscope_end(outer);
        _exit(0);
    }
    waitpid(child, NULL, 0);
    rankscope_end(outer); /* before the span inside it */
    rankscope_end(call);
    rankscope_end(call);
    rankscope_end(rankscope_collective_begin(&collective));
    send_as_this_and_an_earlier_release();
    rankscope_mark("done", "c");
    rankscope_step();
}

int main(int argc, char **argv)
{
    const struct rankscope_identity identity = {
        .size = sizeof(identity),
        .job = "c",
        .given = RANKSCOPE_GIVEN_RANK,
        .rank = 4,
        .timeout_ms = 10000,
    };
    long count = argc == 3 ? strtol(argv[1], NULL, 10) : -1;
    pthread_t threads[16];

    if (count < 0 || count > 16)
        return 2;
    ranges = strtol(argv[2], NULL, 10);
    puts(rankscope_register(&identity, NULL) ? "false" : "true");
    fflush(stdout);
    getchar();
    use_each_call();
    for (long i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, work, NULL);
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    return 0;
}
