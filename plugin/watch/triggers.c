/* Chooses which job to check, and reports the findings that are new. */
#include "plugin/watch/triggers.h"

#include "plugin/watch/retention.h"
#include "plugin/watch/verdict_worker.h"

#define RECHECK_NS (500 * MS_NS)
/* Its peers fail soon after a rank dies, and the verdict should know of them. */
#define AFTER_DEATH_NS SECOND_NS
/* A step that is overdue is checked this often, if that takes a twentieth of the time at most. */
#define OVERDUE_CHECK_NS (2 * SECOND_NS)
#define OVERDUE_DUTY_DIVISOR 20
/* A job is checked after so many steps if they look slow, or if they have taken so long. */
#define ROUTINE_STEPS (RECENT_ROWS * 3 / 4)
#define ROUTINE_NS (30 * SECOND_NS)
/* An incident has the records of so many steps, and of at least this time. */
#define INCIDENT_STEPS 120
#define MIN_INCIDENT_NS (15 * SECOND_NS)
/* Checks of one user's slowdowns may take a hundredth of the time, and this much at a stretch. */
#define DUTY_DIVISOR 100
#define MAX_CREDIT_NS (5 * SECOND_NS)
#define MAX_CASES 4096
#define MAX_REPORTS 16

/* A finding that has been logged. */
struct report {
    int64_t logged_ns;
    uint64_t first_step, last_step;
    uint32_t pid; /* of the rank that was named; 0 for none or several */
    enum cause cause;
    bool is_ending;
};

struct job_case {
    struct entry entry; /* by the uid and the job's name */
    int64_t checked_ns;
    struct saving {
        int64_t at_ns;
        tenant_id tenant;  /* jobs of one name and uid may be several tenants' */
    } saved[2];            /* of a slowdown, and of a hang or death */
    int64_t noted_wait_ns; /* when it was last logged that the job waits for other nodes */
    struct report reports[MAX_REPORTS];
};

/* Users take turns, however many jobs each has. */
struct turn {
    struct entry entry; /* by tenant_id */
    int64_t checked_ns;
    int64_t repaid_ns; /* when the time that its checks have taken will have been earned */
};

/* A trainer at the last check of its job. */
struct checked {
    bool had_exited;
    uint64_t steps;
    int64_t at_ns;
    bool has_diverged; /* its loss, since then */
};

struct triggers {
    struct registry *registry;
    struct trainer_observer observer; /* its state is a struct checked */
    struct verdict_worker worker;
    struct table cases, turns;
    int64_t window_ns, began_ns; /* of the current check */
};

static struct job_case *case_of(struct triggers *triggers, uid_t uid, const char *job)
{
    char key[MAX_JOB_BYTES + 16];
    size_t size = (size_t)snprintf(key, sizeof(key), "%u %s", uid, job);
    struct job_case *found = table_find(&triggers->cases, key, size);

    if (!found && table_count(&triggers->cases) >= MAX_CASES)
        table_remove(&triggers->cases, table_oldest(&triggers->cases));
    return found ? found : table_add(&triggers->cases, key, size, sizeof(*found));
}

static struct turn *turn_of(struct triggers *triggers, tenant_id tenant)
{
    return table_get(&triggers->turns, &tenant, sizeof(tenant), sizeof(struct turn), SIZE_MAX);
}

static tenant_id current_tenant(const struct triggers *triggers)
{
    return tenant_of(triggers->worker.viewer.uid, &triggers->worker.container);
}

static bool is_of_job(const struct trainer *trainer, uid_t uid, const char *job)
{
    return trainer->uid == uid && !strcmp(trainer->identity.job, job);
}

static bool has_unseen_death(const struct triggers *triggers, const struct trainer *trainer)
{
    const struct checked *checked = trainer_state(trainer, &triggers->observer);

    return trainer->exited_ns && !checked->had_exited &&
           (trainer->exit.signal || trainer->exit.status);
}

/* Whatever is logged, the step table must learn of a slowdown before it drops its first rows. */
static bool needs_onsets(const struct triggers *triggers, const struct trainer *trainer,
                         int64_t now_ns)
{
    const struct checked *checked = trainer_state(trainer, &triggers->observer);
    int64_t rest_ns = step_time_detector_is_slow(&trainer->step_times) ? RECHECK_NS : ROUTINE_NS;

    /* The verdict of `run` comes from its trace. */
    if (triggers->registry->config->is_private)
        return false;
    return trainer->step_times.steps - checked->steps >= ROUTINE_STEPS &&
           now_ns - checked->at_ns >= rest_ns;
}

/* 0: it needs no check; 1: it is slow; 2: it stands still, or is dead. */
static int urgency_of(const struct triggers *triggers, const struct trainer *trainer,
                      const struct turn *turn, int64_t now_ns)
{
    const struct config *config = triggers->registry->config;
    const struct checked *checked = trainer_state(trainer, &triggers->observer);
    bool wants_all = config->triggers == TRIGGERS_ALL;

    if (trainer->exited_ns) {
        bool is_due = now_ns - trainer->exited_ns >= AFTER_DEATH_NS;

        return wants_all && is_due && has_unseen_death(triggers, trainer) ? 2 : 0;
    }
    if (!trainer->is_attached && config->triggers != TRIGGERS_OFF &&
        step_time_detector_is_stalled(&trainer->step_times, now_ns))
        return 2;
    if (turn->repaid_ns >= now_ns + MAX_CREDIT_NS * DUTY_DIVISOR)
        return 0;
    if (checked->has_diverged && config->triggers != TRIGGERS_OFF)
        return 1;
    return (wants_all && step_time_detector_is_slow(&trainer->step_times)) ||
           needs_onsets(triggers, trainer, now_ns);
}

static void check_job(struct triggers *triggers, uid_t uid, const char *job, int64_t now_ns)
{
    struct trainer *trainer;

    triggers->window_ns = MIN_INCIDENT_NS;
    DL_FOREACH(triggers->registry->trainers, trainer) {
        struct step_time_detector *times = &trainer->step_times;
        struct checked *checked = trainer_state(trainer, &triggers->observer);

        if (!is_of_job(trainer, uid, job) ||
            (trainer->exited_ns && !has_unseen_death(triggers, trainer)))
            continue;
        triggers->window_ns =
            MAX(triggers->window_ns, now_ns - times->stepped_ns + times->cusum_ns +
                                         INCIDENT_STEPS * MIN(times->usual_ns, 3600 * SECOND_NS));
        *checked = (struct checked){trainer->exited_ns, times->steps, now_ns, false};
        step_time_detector_note_check(times, now_ns);
    }
    triggers->began_ns = now_ns;
    triggers->worker.viewer.uid = uid;
    verdict_worker_judge(&triggers->worker, job, triggers->window_ns, false);
}

/* Picks the next job: round-robin by user, then by urgency, then least recently checked. */
static void choose_job(struct triggers *triggers, int64_t now_ns)
{
    const struct trainer *trainer, *chosen = NULL;
    struct turn *chosen_turn = NULL;
    int64_t oldest_ns = 0;
    int most = 0;

    /* Containers come and go without end. */
    while (table_count(&triggers->turns) > MAX_CASES)
        table_remove(&triggers->turns, table_oldest(&triggers->turns));
    DL_FOREACH(triggers->registry->trainers, trainer) {
        struct turn *turn = turn_of(triggers, trainer->tenant);
        int urgency = turn ? urgency_of(triggers, trainer, turn, now_ns) : 0;
        const struct job_case *known =
            urgency ? case_of(triggers, trainer->uid, trainer->identity.job) : NULL;

        if (!known || now_ns - known->checked_ns < RECHECK_NS)
            continue;
        if (turn != chosen_turn
                ? !chosen_turn || turn->checked_ns < chosen_turn->checked_ns
                : urgency > most || (urgency == most && known->checked_ns < oldest_ns)) {
            chosen = trainer;
            chosen_turn = turn;
            most = urgency;
            oldest_ns = known->checked_ns;
        }
    }
    if (!chosen)
        return;
    chosen_turn->checked_ns = now_ns;
    triggers->worker.container = chosen->container;
    check_job(triggers, chosen->uid, chosen->identity.job, now_ns);
}

static void on_record(void *context, struct trainer *trainer, const activity_t *record)
{
    struct triggers *triggers = context;

    if (record->kind == RANKSCOPE_MARKER && record->start_ns == record->end_ns &&
        !strcmp(record->domain ?: "", DOMAIN_LOSS) && !strcmp(record->name ?: "", LOSS_DIVERGED))
        ((struct checked *)trainer_state(trainer, &triggers->observer))->has_diverged = true;
}

static bool check(void *context)
{
    struct triggers *triggers = context;
    const struct trainer *trainer;

    if (!triggers->worker.is_busy)
        choose_job(triggers, monotonic_ns());
    DL_FOREACH(triggers->registry->trainers, trainer)
        if (has_unseen_death(triggers, trainer) &&
            triggers->registry->config->triggers == TRIGGERS_ALL)
            return true;
    return triggers->worker.is_busy;
}

static struct report report_of(const struct finding *finding)
{
    return (struct report){
        .logged_ns = monotonic_ns(),
        .first_step = finding->first_step,
        .last_step = finding->last_step,
        .pid = finding->rank && finding->ranks.size == sizeof(uint32_t) ? finding->rank->trainer.pid
                                                                        : 0,
        .cause = finding->cause,
        .is_ending = finding->outcome != OUTCOME_SLOW,
    };
}

/* What a stuck rank is doing may read differently from one check to the next, until it dies. */
static bool is_about_the_same(const struct report *a, const struct report *b)
{
    if (!a->logged_ns || a->is_ending != b->is_ending || a->pid != b->pid)
        return false;
    return a->is_ending ? a->first_step == b->first_step &&
                              (a->cause == CAUSE_DIED) == (b->cause == CAUSE_DIED)
                        : a->cause == b->cause;
}

/* Its earlier report, or else the oldest. */
static struct report *place_for(struct job_case *known, const struct report *report)
{
    struct report *oldest = known->reports;

    for (struct report *place = known->reports; place < known->reports + MAX_REPORTS; place++) {
        if (is_about_the_same(place, report))
            return place;
        oldest = place->logged_ns < oldest->logged_ns ? place : oldest;
    }
    return oldest;
}

/* A window holds what has been reported already, and a fault that goes on is no new one. */
static bool is_new_finding(const struct config *config, struct job_case *known,
                           const struct finding *finding)
{
    const struct report report = report_of(finding), *earlier = place_for(known, &report);

    if (finding->may_be_remote_pause || config->triggers == TRIGGERS_OFF)
        return false;
    if (!report.is_ending && config->triggers != TRIGGERS_ALL)
        return false;
    return !is_about_the_same(earlier, &report) ||
           (!report.is_ending && report.last_step != earlier->last_step &&
            report.logged_ns - earlier->logged_ns >= config->incident_interval_ns);
}

#define log_of_job(triggers, ...)                                                                  \
    log_warning_for((triggers)->registry->log, current_tenant(triggers), __VA_ARGS__)

static void log_verdict_line(void *context, const char *line)
{
    const struct triggers *triggers = context;

    if (*line)
        log_of_job(triggers, "  %s", line);
}

static void accept_step_time(struct triggers *triggers)
{
    struct trainer *trainer;

    DL_FOREACH(triggers->registry->trainers, trainer)
        if (is_of_job(trainer, triggers->worker.viewer.uid, triggers->worker.job))
            step_time_detector_rebase(&trainer->step_times);
}

/* The gravest new finding, or NULL. */
static const struct finding *first_new(const struct triggers *triggers, struct job_case *known)
{
    BUFFER_EACH(const struct finding, finding, &triggers->worker.verdict.findings)
        if (is_new_finding(triggers->registry->config, known, finding))
            return finding;
    return NULL;
}

/* Any of the job's trainers may have caused the check. The trace counts against the one named. */
static void take_container_of(struct triggers *triggers, const struct finding *finding)
{
    const struct rank_steps *named = finding->rank ? finding->rank : finding->job->ranks[0];
    const struct trainer *trainer;

    DL_FOREACH(triggers->registry->trainers, trainer)
        if ((uint32_t)trainer->pid == named->trainer.pid)
            triggers->worker.container = trainer->container;
}

static const char *state_of(const struct finding *finding)
{
    if (finding->outcome != OUTCOME_FAILED)
        return outcome_names[finding->outcome];
    return finding->cause == CAUSE_NON_FINITE ? "failing" : "dead";
}

static void report_finding(struct triggers *triggers, struct job_case *known,
                           const struct finding *gravest)
{
    struct saving *saved = &known->saved[gravest->outcome != OUTCOME_SLOW];
    int64_t now_ns = monotonic_ns();
    const struct config *config = triggers->registry->config;
    struct verdict_worker *worker = &triggers->worker;

    if (gravest->outcome == OUTCOME_HUNG && !worker->has_stacks) {
        verdict_worker_judge(worker, strchr(table_key(known), ' ') + 1,
                             triggers->window_ns + 2 * STACKS_MOMENT_NS, true);
        return;
    }
    BUFFER_EACH(const struct finding, finding, &worker->verdict.findings) {
        const struct report report = report_of(finding);

        if (!finding->may_be_remote_pause)
            *place_for(known, &report) = report;
    }
    accept_step_time(triggers);
    take_container_of(triggers, gravest);
    log_of_job(triggers, "job %s is %s:", worker->job, state_of(gravest));
    verdict_each_line(&worker->verdict, log_verdict_line, triggers);
    if (!config->incident_bytes)
        return;
    if (saved->at_ns && saved->tenant == current_tenant(triggers) &&
        now_ns - saved->at_ns < config->incident_interval_ns) {
        log_of_job(triggers, "job %s: its trace is not saved, as one was within incident_interval",
                   worker->job);
        return;
    }
    *saved = (struct saving){now_ns, current_tenant(triggers)};
    verdict_worker_save(worker);
}

static const struct finding *find_remote_wait(const struct verdict *verdict)
{
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->may_be_remote_pause)
            return finding;
    return NULL;
}

/* Only the other nodes can tell their saves from their hangs, and they log the latter. */
static void note_remote_wait(struct triggers *triggers, struct job_case *known, int64_t now_ns)
{
    const struct finding *wait = find_remote_wait(&triggers->worker.verdict);
    int64_t interval_ns = triggers->registry->config->incident_interval_ns;

    if (!wait || triggers->registry->config->triggers == TRIGGERS_OFF)
        return;
    if (known->noted_wait_ns && now_ns - known->noted_wait_ns < MAX(interval_ns, wait->cost_ns))
        return;
    known->noted_wait_ns = now_ns;
    log_of_job(triggers,
               "job %s waits %s for ranks on other nodes; to see what they are doing, give those "
               "nodes to `rankscope why` with --hosts",
               triggers->worker.job, wait->headline);
}

static bool may_become_hang(const struct verdict *verdict)
{
    BUFFER_EACH(struct judged_job *const, job, &verdict->jobs)
        if ((*job)->is_overdue)
            return true;
    return find_remote_wait(verdict) != NULL;
}

/* Checks of a standstill grow rarer, but not while it is a pause that has yet to run out. */
static void recheck_soon(struct triggers *triggers, int64_t now_ns)
{
    int64_t within_ns = MAX(OVERDUE_CHECK_NS, OVERDUE_DUTY_DIVISOR * (now_ns - triggers->began_ns));
    struct trainer *trainer;

    DL_FOREACH(triggers->registry->trainers, trainer)
        if (is_of_job(trainer, triggers->worker.viewer.uid, triggers->worker.job) &&
            triggers->began_ns - trainer->step_times.stepped_ns < PAUSE_HANG_NS + OVERDUE_CHECK_NS)
            step_time_detector_recheck_within(&trainer->step_times, now_ns, within_ns);
}

static void on_done(void *context)
{
    struct triggers *triggers = context;
    struct verdict_worker *worker = &triggers->worker;
    struct job_case *known = case_of(triggers, worker->viewer.uid, worker->job);
    struct turn *turn = turn_of(triggers, current_tenant(triggers));
    const struct finding *gravest = worker->result || !known ? NULL : first_new(triggers, known);
    bool has_failed_to_save = worker->result && worker->is_saving;
    int64_t now_ns = monotonic_ns();

    if (worker->result)
        log_of_job(triggers, "job %s: %s: %s", worker->job,
                   worker->is_saving ? "its trace is not saved" : "no verdict", worker->error.text);
    else if (worker->is_saving)
        log_of_job(triggers, "job %s: its trace is saved as %s", worker->job, worker->path);
    else if (gravest)
        report_finding(triggers, known, gravest);
    else if (known)
        note_remote_wait(triggers, known, now_ns);
    if (known && has_failed_to_save)
        known->saved[0].at_ns = known->saved[1].at_ns = 0;
    if (known)
        known->checked_ns = now_ns;
    if (worker->is_busy)
        return;
    if (may_become_hang(&worker->verdict))
        recheck_soon(triggers, now_ns);
    if (turn)
        turn->repaid_ns =
            MIN(MAX(turn->repaid_ns, now_ns) + (now_ns - triggers->began_ns) * DUTY_DIVISOR,
                now_ns + 2 * MAX_CREDIT_NS * DUTY_DIVISOR);
    verdict_worker_rest(worker);
}

int triggers_new(struct triggers **out, struct service *service, struct step_table *table,
                 error_text *error)
{
    struct triggers *triggers = *out = calloc(1, sizeof(*triggers));

    if (!triggers)
        return fail_memory(error);
    triggers->registry = service->registry;
    triggers->worker =
        (struct verdict_worker){.service = service,
                                .table = table,
                                .on_done = on_done,
                                .context = triggers,
                                .most_bytes = service->registry->config->store_bytes};
    triggers->observer = (struct trainer_observer){
        .state_size = sizeof(struct checked), .on_record = on_record, .context = triggers};
    registry_add_observer(service->registry, &triggers->observer);
    step_table_on_check(table, check, triggers);
    return verdict_worker_open(&triggers->worker, error);
}

void triggers_free(struct triggers *triggers)
{
    if (!triggers)
        return;
    verdict_worker_close(&triggers->worker);
    registry_remove_observer(triggers->registry, &triggers->observer);
    table_clear(&triggers->cases);
    table_clear(&triggers->turns);
    free(triggers);
}
