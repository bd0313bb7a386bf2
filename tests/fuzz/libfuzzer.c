/* Runs the target $FUZZ_TARGET under libFuzzer, after writing its seeds into $FUZZ_SEEDS. */
#include "tests/fuzz/fuzz.h"

#include <signal.h>
#include <stdio.h>
#include <sys/time.h>

/* libFuzzer's own limit is on the wall clock, which says little on a busy machine. */
#define MAX_CPU_SECONDS 10

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const struct target *chosen;

static void write_seed(const struct target *target, struct input seed)
{
    static unsigned count;
    error_text path;

    error_format(&path, "%s/seed-%u", getenv("FUZZ_SEEDS"), count++);
    write_file(path.text, seed);
}

/* libFuzzer keeps the input after SIGABRT, and ends with its figures after SIGUSR1. */
static void on_cpu_limit(int number)
{
    raise(number == SIGPROF ? SIGABRT : SIGUSR1);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *name = getenv("FUZZ_TARGET");

    for (const struct target *const *target = targets; *target; target++)
        if (!name)
            puts((*target)->name);
        else if (!strcmp(name, (*target)->name))
            chosen = *target;
    if (!chosen)
        exit(name ? 2 : 0);
    signal(SIGPROF, on_cpu_limit);
    signal(SIGXCPU, on_cpu_limit);
    enter_folder();
    atexit(leave_folder);
    if (getenv("FUZZ_SEEDS"))
        each_seed(chosen, write_seed);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_sec = MAX_CPU_SECONDS}, NULL);
    chosen->run((struct input){data, size});
    return 0;
}
