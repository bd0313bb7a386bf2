/* Assigns a rank and an attempt to each capture, so that they form one job. */
#include "plugin/import/ascend/private.h"

static int by_host(const void *left, const void *right)
{
    return strverscmp(((const struct capture *)left)->host, ((const struct capture *)right)->host);
}

static int by_start(const void *left, const void *right)
{
    const struct capture *a = left, *b = right;

    return ORDER_BY(ORDER(a->start_us, b->start_us), strcmp(a->path, b->path));
}

static int by_trainer(const void *left, const void *right)
{
    const struct capture *a = left, *b = right;

    return ORDER_BY(ORDER(a->identity.attempt, b->identity.attempt),
                    ORDER(a->identity.rank, b->identity.rank), by_start(a, b));
}

static uint32_t device_of(const struct capture *capture)
{
    return capture->device_id % RANKSCOPE_HOST_CLOCK;
}

/* Numbers ranks by host and then by device, as launchers do, starting after the stated ranks. */
static size_t guess_ranks(struct capture *captures, size_t count)
{
    uint32_t first = 0, devices = 0;
    const char *host = NULL;
    size_t guessed = 0;

    qsort(captures, count, sizeof(*captures), by_host);
    for (size_t i = 0; i < count; i++) {
        if (captures[i].has_rank)
            first = MAX(first, captures[i].identity.rank + 1);
        else
            devices = MAX(devices, device_of(&captures[i]) + 1);
    }
    for (size_t i = 0; i < count; i++) {
        if (captures[i].has_rank)
            continue;
        if (host && strcmp(host, captures[i].host) != 0)
            first += devices;
        host = captures[i].host;
        captures[i].identity.rank = first + device_of(&captures[i]);
        guessed++;
    }
    return guessed;
}

/* Whether `later` is a later period of the same process. With equal starts it is only a copy. */
static bool is_continuation(const struct capture *earlier, const struct capture *later)
{
    return later->pid && later->pid == earlier->pid && !strcmp(later->host, earlier->host) &&
           later->start_us > earlier->start_us;
}

/* The index, in (first, last], of the capture that starts longest after its predecessor. */
static size_t after_longest_pause(const struct capture *captures, size_t first, size_t last)
{
    size_t best = last;

    for (size_t i = last - 1; i > first; i--)
        if (captures[i].start_us - captures[i - 1].start_us >
            captures[best].start_us - captures[best - 1].start_us)
            best = i;
    return best;
}

/*
 * Sets each capture's attempt, and returns the number of restarts. A rank that reappears in another
 * process means that the job restarted.
 */
static uint32_t count_attempts(struct capture *captures, size_t count)
{
    uint32_t restarts = 0;
    size_t first = 0;

    qsort(captures, count, sizeof(*captures), by_start);
    for (size_t i = 0; i < count; i++) {
        size_t before = i;

        while (before > first && captures[before - 1].identity.rank != captures[i].identity.rank)
            before--;
        captures[i].identity.attempt = restarts;
        if (before == first || is_continuation(&captures[before - 1], &captures[i]))
            continue;
        restarts++;
        first = after_longest_pause(captures, before - 1, i);
        for (size_t moved = first; moved <= i; moved++)
            captures[moved].identity.attempt = restarts;
    }
    return restarts;
}

static void set_identities(struct capture *captures, size_t count,
                           const struct identity *environment)
{
    uint32_t world_size = environment->world_size;

    qsort(captures, count, sizeof(*captures), by_trainer);
    for (size_t i = 0; count > 1 && i < count; i++)
        world_size = MAX(world_size, captures[i].identity.rank + 1);
    for (size_t i = 0; i < count; i++) {
        struct identity identity = *environment;

        identity.rank = captures[i].identity.rank;
        identity.attempt += captures[i].identity.attempt;
        identity.local_rank = device_of(&captures[i]);
        identity.world_size = identity.rank < world_size ? world_size : 0;
        captures[i].identity = identity;
        captures[i].continues = i && identity.rank == captures[i - 1].identity.rank &&
                                identity.attempt == captures[i - 1].identity.attempt;
        if (!*captures[i].host)
            gethostname(captures[i].host, HOST_NAME_MAX);
    }
}

void capture_set_assign_ranks(const struct capture_context *context)
{
    struct capture *captures = context->set->captures.data;
    size_t count = BUFFER_COUNT(&context->set->captures, struct capture);
    struct identity environment;

    identity_resolve(&environment, NULL);
    /* Only RANK overrides a capture's own rank: other launchers' variables may be set by chance. */
    if (count == 1 && (!captures->has_rank || secure_getenv("RANK"))) {
        captures->identity = environment;
        gethostname(captures->host, HOST_NAME_MAX);
        return;
    }
    size_t guessed = guess_ranks(captures, count);
    if (guessed)
        capture_note(context,
                     "%zu of the %zu captures state no rank, so theirs follow from their hosts and "
                     "devices; to set one, put an empty profiler_info_RANK.json in its folder",
                     guessed, count);
    uint32_t restarts = count_attempts(captures, count);
    if (restarts)
        capture_note(context,
                     "several processes have the same rank, so the captures are taken as %u "
                     "attempts of the job, in order of time",
                     restarts + 1);
    set_identities(captures, count, &environment);
}
