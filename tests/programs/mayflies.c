/*
 * `mayflies COUNT`: so many trainers, eight at a time. Each takes a step, makes rank % 7 marks, and
 * ends inside a range: by rank % 3 with exit(), _exit() or SIGKILL. Fails if any ended otherwise.
 */
#include <err.h>
#include <rankscope/agent.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define AT_ONCE 8

static void live(uint32_t rank)
{
    const struct rankscope_identity identity = {
        .size = sizeof(identity), .given = RANKSCOPE_GIVEN_RANK, .rank = rank, .timeout_ms = 60000};
    struct rankscope_error error;

    if (rankscope_register(&identity, &error))
        errx(1, "rank %u: %s", rank, error.text);
    rankscope_step();
    for (uint32_t i = 0; i < rank % 7; i++)
        rankscope_mark("work", "c");
    rankscope_range_begin("last", "c");
    if (rank % 3 == 0)
        exit(0);
    if (rank % 3 == 1)
        _exit(0);
    raise(SIGKILL);
}

static void reap(pid_t child, uint32_t rank)
{
    int status = -1;

    if (waitpid(child, &status, 0) < 0 || status != (rank % 3 == 2 ? SIGKILL : 0))
        errx(1, "rank %u ended with the status %#x", rank, status);
}

int main(int argc, char **argv)
{
    uint32_t count = argc == 2 ? (uint32_t)strtoul(argv[1], NULL, 10) : 0;
    pid_t children[AT_ONCE] = {0};

    for (uint32_t rank = 0; rank < count + AT_ONCE; rank++) {
        pid_t *child = &children[rank % AT_ONCE];

        if (*child)
            reap(*child, rank - AT_ONCE);
        *child = rank < count ? fork() : 0;
        if (rank < count && !*child)
            live(rank);
    }
    return 0;
}
