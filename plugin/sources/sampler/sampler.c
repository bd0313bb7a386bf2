/* A sampler's thread, its timing, and the queue from which the monitor's loop takes its records. */
#include "plugin/sources/sampler/private.h"
#include "proto/util/signals.h"

#define MAX_QUEUED_BYTES (4 * MIB)
#define STOP_WAIT_NS (20 * MS_NS)
/* However slow a process is to read, its sampler rests for so many times as long as it ran. */
#define REST_FACTOR 20

struct queued {
    struct queued *next;
    activity_t record;
    char texts[];
};

struct sampler {
    pid_t pid;
    uint64_t start_ticks;
    uid_t uid;
    pthread_t thread;
    struct rounds rounds; /* only the thread uses it */

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    struct sampler_plan plan;
    struct queued *first, **last;
    size_t queued_bytes;
    uint64_t dropped;
    bool is_hurried, must_stop, has_ended, is_abandoned;
};

static struct queued *copy_record(const activity_t *record, size_t *size)
{
    const struct kind *kind = &activity_kinds[record->kind];

    *size = sizeof(struct queued);
    for (const struct field *field = kind->fields; field < kind->fields + kind->field_count;
         field++)
        *size += field->type == FIELD_TEXT ? strlen(field_text(record, field)) + 1 : 0;
    struct queued *copy = malloc(*size);
    if (!copy)
        return NULL;
    *copy = (struct queued){.record = *record};
    char *at = copy->texts;
    for (const struct field *field = kind->fields; field < kind->fields + kind->field_count;
         field++) {
        if (field->type != FIELD_TEXT)
            continue;
        field_set_text(&copy->record, field, at);
        at = stpcpy(at, field_text(record, field)) + 1;
    }
    return copy;
}

static void enqueue(void *context, const activity_t *record)
{
    struct sampler *sampler = context;
    size_t size;
    struct queued *copy = copy_record(record, &size);

    pthread_mutex_lock(&sampler->lock);
    if (copy && sampler->queued_bytes + size <= MAX_QUEUED_BYTES) {
        sampler->queued_bytes += size;
        *sampler->last = copy;
        sampler->last = &copy->next;
    } else {
        sampler->dropped++;
        free(copy);
    }
    pthread_mutex_unlock(&sampler->lock);
}

void sampler_drain(struct sampler *sampler, activity_sink sink, void *context)
{
    pthread_mutex_lock(&sampler->lock);
    struct queued *item = sampler->first;
    uint64_t dropped = sampler->dropped;
    sampler->first = NULL;
    sampler->last = &sampler->first;
    sampler->queued_bytes = sampler->dropped = 0;
    pthread_mutex_unlock(&sampler->lock);

    for (struct queued *next; item; item = next) {
        next = item->next;
        sink(context, &item->record);
        free(item);
    }
    if (dropped) {
        const activity_t gap = activity_gap("samples", dropped, monotonic_ns(), monotonic_ns());

        sink(context, &gap);
    }
}

static void discard(void *context, const activity_t *record)
{
}

static void sampler_free(struct sampler *sampler)
{
    sampler_drain(sampler, discard, NULL);
    pthread_cond_destroy(&sampler->changed);
    pthread_mutex_destroy(&sampler->lock);
    free(sampler);
}

static struct timespec timespec_of(int64_t ns)
{
    return (struct timespec){ns / SECOND_NS, ns % SECOND_NS};
}

/* The period varies at random, or samples could fall on one place in every step. */
static int64_t next_wait_ns(const struct sampler_plan *plan, unsigned *seed)
{
    int64_t ns = plan->period_ns / 2 + plan->period_ns / 1024 * (rand_r(seed) % 1024);

    if (!plan->period_ns)
        return plan->sweep_ns ? plan->sweep_ns : YEAR_NS;
    return plan->sweep_ns ? MIN(ns, plan->sweep_ns) : ns;
}

/* Waits until the next round is due, and gets its plan. False if the sampler must stop. */
static bool await_round(struct sampler *sampler, int64_t rested_ns, int64_t due_ns,
                        struct sampler_plan *plan)
{
    pthread_mutex_lock(&sampler->lock);
    for (int result = 0; !sampler->must_stop && result != ETIMEDOUT;) {
        const struct timespec until =
            timespec_of(sampler->is_hurried ? rested_ns : MAX(rested_ns, due_ns));

        result = pthread_cond_clockwait(&sampler->changed, &sampler->lock, CLOCK_MONOTONIC, &until);
    }
    sampler->is_hurried = false;
    *plan = sampler->plan;
    bool goes_on = !sampler->must_stop;
    pthread_mutex_unlock(&sampler->lock);
    return goes_on;
}

static void take_rounds(struct sampler *sampler)
{
    int64_t rested_ns = 0, due_ns = 0, cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    unsigned seed = (unsigned)sampler->pid;
    struct sampler_plan plan;

    while (await_round(sampler, rested_ns, due_ns, &plan)) {
        int64_t began_ns = monotonic_ns();

        if (!rounds_take(&sampler->rounds, &plan))
            return;
        int64_t now_ns = monotonic_ns();
        due_ns = now_ns + next_wait_ns(&plan, &seed);
        rested_ns = now_ns;
        /* Reading the thread's CPU time is a system call, so a quick round goes without. */
        if (now_ns - began_ns > MS_NS) {
            int64_t before_ns = cpu_ns;

            cpu_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
            rested_ns += REST_FACTOR * MIN(cpu_ns - before_ns, now_ns - began_ns);
        }
    }
}

static void *run(void *context)
{
    struct sampler *sampler = context;

    pthread_setname_np(pthread_self(), "rankscope-stack");
    if (rounds_open(&sampler->rounds, sampler->pid, sampler->start_ticks, sampler->uid))
        take_rounds(sampler);
    rounds_close(&sampler->rounds);
    pthread_mutex_lock(&sampler->lock);
    sampler->has_ended = true;
    bool is_abandoned = sampler->is_abandoned;
    pthread_mutex_unlock(&sampler->lock);
    if (is_abandoned)
        sampler_free(sampler);
    return NULL;
}

struct sampler *sampler_start(pid_t pid, uint64_t start_ticks, uid_t uid,
                              const struct sampler_plan *plan)
{
    struct sampler *sampler = calloc(1, sizeof(*sampler));

    if (!sampler)
        return NULL;
    sampler->pid = pid;
    sampler->start_ticks = start_ticks;
    sampler->uid = uid;
    sampler->rounds.sink = enqueue;
    sampler->rounds.context = sampler;
    sampler->plan = *plan;
    sampler->last = &sampler->first;
    pthread_mutex_init(&sampler->lock, NULL);
    pthread_cond_init(&sampler->changed, NULL);
    if (!thread_start(&sampler->thread, run, sampler))
        return sampler;
    sampler_free(sampler);
    return NULL;
}

static bool is_sooner(int64_t period_ns, int64_t former_ns)
{
    return period_ns && (!former_ns || period_ns < former_ns);
}

void sampler_set_plan(struct sampler *sampler, const struct sampler_plan *plan)
{
    pthread_mutex_lock(&sampler->lock);
    if (is_sooner(plan->period_ns, sampler->plan.period_ns) ||
        is_sooner(plan->sweep_ns, sampler->plan.sweep_ns)) {
        sampler->is_hurried = true;
        pthread_cond_signal(&sampler->changed);
    }
    sampler->plan = *plan;
    pthread_mutex_unlock(&sampler->lock);
}

bool sampler_has_ended(struct sampler *sampler)
{
    pthread_mutex_lock(&sampler->lock);
    bool has_ended = sampler->has_ended;
    pthread_mutex_unlock(&sampler->lock);
    return has_ended;
}

void sampler_stop(struct sampler *sampler)
{
    if (!sampler)
        return;
    const struct timespec until = timespec_of(clock_ns(CLOCK_REALTIME) + STOP_WAIT_NS);
    pthread_t thread = sampler->thread;

    pthread_mutex_lock(&sampler->lock);
    sampler->must_stop = true;
    pthread_cond_signal(&sampler->changed);
    pthread_mutex_unlock(&sampler->lock);
    if (pthread_timedjoin_np(thread, NULL, &until))
        pthread_detach(thread);
    pthread_mutex_lock(&sampler->lock);
    bool has_ended = sampler->has_ended;
    sampler->is_abandoned = !has_ended;
    pthread_mutex_unlock(&sampler->lock);
    if (has_ended)
        sampler_free(sampler);
}
