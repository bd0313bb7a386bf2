/* Chooses the threads of each round of samples, and makes their records. */
#include "plugin/core/proc.h"
#include "plugin/sources/sampler/private.h"

#define LIST_PERIOD_NS (5 * SECOND_NS)
#define MAX_WORKERS_NAME_BYTES (2 * MIB)
#define WORKER_RETRY_NS (10 * SECOND_NS)
#define DESCRIBE_PERIOD_NS (600 * SECOND_NS)
/* The resident memory is read in one of so many rounds, and at most so often. */
#define ROUNDS_PER_COUNT 8
#define MIN_COUNT_PERIOD_NS (100 * MS_NS)
/* The other threads and the workers take turns, in one of so many rounds at the usual rate. */
#define ROUNDS_PER_TURN 4
#define FAST_PERIOD_NS (50 * MS_NS)
/* An exception is recorded once it has been handled for so long, and again while that lasts. */
#define HANDLING_NS (100 * MS_NS)
#define HANDLING_PERIOD_NS SECOND_NS

static void emit(struct rounds *rounds, activity_t *record)
{
    record->start_ns = record->end_ns = record->end_ns ? record->end_ns : monotonic_ns();
    rounds->sink(rounds->context, record);
}

static void emit_counter(struct rounds *rounds, const char *name, uint64_t value)
{
    emit(rounds, &(activity_t){.kind = RANKSCOPE_COUNTER,
                               .name = name,
                               .scope = "process",
                               .pid = (uint32_t)rounds->trainer.pid,
                               .value = value});
}

static void watch_exception(struct rounds *rounds, const struct target_thread *thread)
{
    struct python *python = &rounds->trainer.python;
    uint64_t address = python_find_exception(python, &thread->python);
    struct python_exception exception;

    if (address != rounds->exception)
        rounds->exception_due_ns = thread->sampled_ns + HANDLING_NS;
    rounds->exception = address;
    if (!address || thread->sampled_ns < rounds->exception_due_ns ||
        !python_read_exception(python, address, &exception))
        return;
    rounds->exception_due_ns = thread->sampled_ns + HANDLING_PERIOD_NS;
    emit(rounds, &(activity_t){.kind = RANKSCOPE_EXCEPTION,
                               .name = exception.type,
                               .text = exception.message,
                               .user_stack = exception.stack,
                               .source = EXCEPTION_HANDLING,
                               .pid = (uint32_t)rounds->trainer.pid,
                               .tid = (uint32_t)thread->tid});
}

struct turn {
    int64_t period_ns; /* between two samples of this thread */
    bool is_training, skips_idle;
};

static void sample(struct rounds *rounds, struct target *target, struct target_thread *thread,
                   struct turn turn)
{
    int64_t before_ns = thread->sampled_ns;
    struct wait wait;

    wait_read(target, thread->tid, &wait);
    thread->sampled_ns = monotonic_ns();
    if (turn.skips_idle && (!strcmp(wait.kind, WAIT_LOCK) || !strcmp(wait.kind, WAIT_TIMER)))
        return;
    int result = python_read_stack(&target->python, &thread->python, rounds->stack);
    rounds->torn += result == -EAGAIN;
    if (result == -ESRCH)
        target->listed_ns = 0;
    if (result || !*rounds->stack)
        return;
    if (turn.is_training)
        watch_exception(rounds, thread);
    wait_name(target, &wait, turn.period_ns);
    emit(rounds, &(activity_t){
                     .kind = RANKSCOPE_SAMPLE,
                     .end_ns = thread->sampled_ns,
                     .pid = (uint32_t)target->pid,
                     .tid = (uint32_t)thread->tid,
                     .comm = thread->python.name,
                     .user_stack = rounds->stack,
                     .weight_ns = (uint64_t)(before_ns ? MIN(thread->sampled_ns - before_ns,
                                                             2 * turn.period_ns)
                                                       : turn.period_ns),
                     .wait_kind = wait.kind,
                     .wait_name = wait.name,
                     .mount = wait.mount,
                 });
}

static void close_worker(struct worker *worker)
{
    if (worker->is_open)
        target_close(&worker->target);
    worker->is_open = false;
}

/* NULL if it has no Python that can be read. */
static struct target *get_worker(struct rounds *rounds, const struct sampler_plan *plan, size_t i)
{
    struct worker *worker = &rounds->workers[i];

    if (worker->is_open && !worker->target.listed_ns && !target_is_alive(&worker->target))
        close_worker(worker);
    if (!plan->workers[i] || (!worker->is_open && monotonic_ns() < worker->retry_ns))
        return NULL;
    if (worker->is_open)
        return &worker->target;
    worker->is_open = true;
    if (!target_open(&worker->target, &rounds->memory, plan->workers[i], rounds->trainer.uid,
                     rounds->trainer.base))
        return &worker->target;
    close_worker(worker);
    worker->retry_ns = monotonic_ns() + WORKER_RETRY_NS;
    return NULL;
}

/* Each interpreter's cache of names has a bound, and so have those of all the workers together. */
static void trim_workers_names(struct rounds *rounds)
{
    size_t bytes = 0;

    for (size_t i = 0; i < SAMPLER_MAX_WORKERS; i++) {
        bytes += rounds->workers[i].target.python.code_bytes;
        if (bytes > MAX_WORKERS_NAME_BYTES)
            python_forget(&rounds->workers[i].target.python);
    }
}

/* Returns how many workers there are. */
static size_t drop_former_workers(struct rounds *rounds, const struct sampler_plan *plan)
{
    size_t count = 0;

    for (size_t i = 0; i < SAMPLER_MAX_WORKERS; i++) {
        struct worker *worker = &rounds->workers[i];

        if (worker->target.pid && worker->target.pid != plan->workers[i]) {
            close_worker(worker);
            *worker = (struct worker){0};
        }
        count += plan->workers[i] && (worker->is_open || !worker->retry_ns);
    }
    return count;
}

static void sweep(struct rounds *rounds, const struct sampler_plan *plan)
{
    for (size_t i = 0; i <= SAMPLER_MAX_WORKERS; i++) {
        struct target *target = i ? get_worker(rounds, plan, i - 1) : &rounds->trainer;

        if (!target)
            continue;
        target_list_threads(target, 0);
        BUFFER_EACH(struct target_thread, thread, &target->threads)
            if (thread->tid != plan->tid)
                sample(rounds, target, thread, (struct turn){.period_ns = plan->sweep_ns});
    }
}

static void sample_next_worker(struct rounds *rounds, const struct sampler_plan *plan,
                               int64_t period_ns)
{
    struct target *target = NULL;

    for (size_t tried = 0; !target && tried < SAMPLER_MAX_WORKERS; tried++)
        target = get_worker(rounds, plan, rounds->next_worker++ % SAMPLER_MAX_WORKERS);
    if (!target)
        return;
    /* Only its main thread is wanted, and that stays. */
    target_list_threads(target, target->listed_ns ? YEAR_NS : 0);
    struct target_thread *thread = target_find_thread(target, target->pid);
    if (thread)
        sample(rounds, target, thread, (struct turn){.period_ns = period_ns});
}

static void take_turn(struct rounds *rounds, const struct sampler_plan *plan, size_t worker_count)
{
    struct target_thread *threads = rounds->trainer.threads.data;
    size_t count = BUFFER_COUNT(&rounds->trainer.threads, struct target_thread);
    bool is_fast = plan->period_ns < FAST_PERIOD_NS;
    int64_t period_ns = plan->period_ns * (is_fast ? 1 : ROUNDS_PER_TURN);

    if (count > 1 && (is_fast || rounds->count % ROUNDS_PER_TURN == 0)) {
        struct target_thread *thread = &threads[rounds->next_thread++ % count];

        if (thread->tid == plan->tid)
            thread = &threads[rounds->next_thread++ % count];
        sample(rounds, &rounds->trainer, thread,
               (struct turn){period_ns * (int64_t)(count - 1), .skips_idle = true});
    }
    if (is_fast || rounds->count % ROUNDS_PER_TURN == 0)
        sample_next_worker(rounds, plan, period_ns * (int64_t)MAX(worker_count, 1));
}

static void count_and_describe(struct rounds *rounds, const struct sampler_plan *plan,
                               int64_t now_ns)
{
    char text[128];

    if (rounds->count % ROUNDS_PER_COUNT == 0 &&
        now_ns - rounds->counted_ns >= MIN_COUNT_PERIOD_NS) {
        rounds->counted_ns = now_ns;
        if (target_read_file(&rounds->trainer, "statm", text, sizeof(text)))
            emit_counter(rounds, COUNTER_RESIDENT,
                         strtoull(text + strcspn(text, " "), NULL, 10) * (uint64_t)getpagesize());
        if (rounds->torn)
            emit_counter(rounds, COUNTER_TORN, rounds->torn);
        rounds->torn = 0;
    }
    /* A script may change its affinity and its limits as it starts. */
    if (!rounds->described_ns || now_ns - rounds->described_ns >= DESCRIBE_PERIOD_NS ||
        plan->has_stepped != rounds->has_stepped) {
        rounds->described_ns = now_ns;
        rounds->has_stepped = plan->has_stepped;
        environment_read(&rounds->trainer, rounds->sink, rounds->context);
    }
}

bool rounds_take(struct rounds *rounds, const struct sampler_plan *plan)
{
    struct target *trainer = &rounds->trainer;
    size_t worker_count = drop_former_workers(rounds, plan);
    int64_t now_ns = monotonic_ns();

    if (!trainer->listed_ns && !target_is_alive(trainer))
        return false;
    target_list_threads(trainer, plan->period_ns < FAST_PERIOD_NS ? SECOND_NS : LIST_PERIOD_NS);

    struct target_thread *training = target_find_thread(trainer, plan->tid);
    if (training)
        sample(
            rounds, trainer, training,
            (struct turn){plan->period_ns ? plan->period_ns : plan->sweep_ns, .is_training = true});
    else
        trainer->listed_ns = 0;
    if (plan->sweep_ns && now_ns - rounds->swept_ns >= plan->sweep_ns) {
        rounds->swept_ns = now_ns;
        sweep(rounds, plan);
    } else if (plan->period_ns) {
        take_turn(rounds, plan, worker_count);
    }
    trim_workers_names(rounds);
    count_and_describe(rounds, plan, now_ns);
    rounds->count++;
    return true;
}

bool rounds_open(struct rounds *rounds, pid_t pid, uint64_t start_ticks, uid_t uid)
{
    int result = target_open(&rounds->trainer, &rounds->memory, pid, uid, 0);
    struct proc_stat stat;
    error_text why;

    if (result == -ENOENT || !proc_stat(pid, pid, &stat) || stat.start_ticks != start_ticks ||
        stat.has_ended)
        return false;
    if (result == -ENOTSUP)
        error_format(&why,
                     "its Python is %.40s, and this rankscope reads 3.9 to 3.14, with the GIL",
                     text_of_python(&rounds->trainer.python).text);
    else
        error_format(&why, "the monitor may not read its memory; it needs CAP_SYS_PTRACE, and the "
                           "process must be dumpable");
    if (result == -ENOTSUP || (result && strstr(stat.comm, "python")))
        emit_fact(FACT_NO_STACKS, why.text, rounds->sink, rounds->context);
    return !result;
}

void rounds_close(struct rounds *rounds)
{
    if (rounds->torn)
        emit_counter(rounds, COUNTER_TORN, rounds->torn);
    target_close(&rounds->trainer);
    for (size_t i = 0; i < SAMPLER_MAX_WORKERS; i++)
        close_worker(&rounds->workers[i]);
}
