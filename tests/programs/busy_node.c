/*
 * busy_node RANKS STEP_MS: a job with as many threads and collectives as a large one. Each rank has
 * 60 threads, of which one polls, and 8 workers. Only a step's last collective really waits.
 * A line on standard input makes rank 1 wait for its loader from then on, and prints that step.
 */
#include <pthread.h>
#include <rankscope/agent.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define THREADS 60
#define WORKERS 8
#define COLLECTIVES 2000
#define BURSTS 10 /* of collectives, spread over the step */
#define POLL_US 50
#define FAULT_PERCENT 30

struct shared {
    pthread_barrier_t barrier;
    int has_fault;
};

static _Noreturn void *sleep_for_ever(void *period_us)
{
    for (;;)
        usleep(*(const useconds_t *)period_us);
}

static void start_helpers(useconds_t step_us)
{
    static useconds_t poll_us = POLL_US, idle_us = 1000000;
    pthread_t thread;

    for (int i = 0; i < WORKERS; i++) {
        if (fork())
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sleep_for_ever(&step_us);
    }
    for (int i = 1; i < THREADS; i++)
        if (pthread_create(&thread, NULL, sleep_for_ever, i == 1 ? &poll_us : &idle_us))
            exit(1);
}

static void run_step(struct shared *shared, useconds_t step_us)
{
    const struct rankscope_collective all_reduce = {.size = sizeof(all_reduce),
                                                    .name = "all_reduce",
                                                    .data_type = "float32",
                                                    .comm_name = "world",
                                                    .count = 1024};

    for (int i = 0; i < COLLECTIVES; i++) {
        if (i % (COLLECTIVES / BURSTS) == 0)
            usleep(step_us / BURSTS);
        rankscope_span span = rankscope_collective_begin(&all_reduce);
        if (i == COLLECTIVES - 1)
            pthread_barrier_wait(&shared->barrier);
        rankscope_end(span);
    }
    rankscope_step();
}

static _Noreturn void train(struct shared *shared, uint32_t rank, uint32_t ranks,
                            useconds_t step_us)
{
    const struct rankscope_identity identity = {.size = sizeof(identity),
                                                .job = "busy",
                                                .given = RANKSCOPE_GIVEN_RANK |
                                                         RANKSCOPE_GIVEN_WORLD_SIZE,
                                                .rank = rank,
                                                .world_size = ranks,
                                                .timeout_ms = 30000};
    bool has_fault = false;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (rankscope_register(&identity, NULL))
        exit(1);
    start_helpers(step_us);
    /* On a machine with fewer CPUs than ranks, the pollers would really hold the job up. */
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1});
    for (unsigned step = 0;; step++) {
        if (rank == 1 && __atomic_load_n(&shared->has_fault, __ATOMIC_RELAXED)) {
            if (!has_fault)
                dprintf(STDOUT_FILENO, "%u\n", step);
            has_fault = true;
            rankscope_span span = rankscope_range_begin("next", "dataloader");
            usleep(step_us / 100 * FAULT_PERCENT);
            rankscope_end(span);
        }
        run_step(shared, step_us);
    }
}

int main(int argc, char **argv)
{
    struct shared *shared =
        mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;

    if (argc != 3 || shared == MAP_FAILED)
        return 2;
    uint32_t ranks = (uint32_t)strtoul(argv[1], NULL, 10);
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared->barrier, &attributes, ranks);
    for (uint32_t rank = 0; rank < ranks; rank++)
        if (!fork())
            train(shared, rank, ranks, (useconds_t)strtoul(argv[2], NULL, 10) * 1000);
    while (getchar() != EOF)
        __atomic_store_n(&shared->has_fault, 1, __ATOMIC_RELAXED);
    return 0;
}
