/* Lists the metrics: of each rank, of each finding, and of the monitor itself. */
#include "plugin/watch/metrics.h"

#include "plugin/core/proc.h"
#include "plugin/verdict/support.h"

#include <unistd.h>

#define ARENA_BYTES (64 * MIB)
#define ACTIVE_NS (60 * SECOND_NS)
#define ACTIVE_STEPS 3
#define SECONDS(ns) ((double)(ns) / SECOND_NS)

struct listing {
    const struct publisher *publisher;
    struct arena arena;
    struct buffer metrics;
    struct rankscope_metric next; /* its name, help and type */
    bool is_out_of_memory;
};

static void declare(struct listing *list, const char *name, const char *help)
{
    bool is_counter = !strcmp(name + strlen(name) - strlen("_total"), "_total");

    list->next = (struct rankscope_metric){.name = name, .help = help, .is_counter = is_counter};
}

static void add(struct listing *list, const struct rankscope_label *labels, size_t count,
                double value)
{
    struct rankscope_label *copies =
        count ? arena_alloc(&list->arena, count * sizeof(*labels)) : NULL;
    struct rankscope_metric *metric =
        copies || !count ? buffer_grow(&list->metrics, sizeof(*metric)) : NULL;

    list->is_out_of_memory |= !metric;
    if (!metric)
        return;
    for (size_t i = 0; i < count; i++)
        copies[i] = labels[i];
    *metric = list->next;
    metric->labels = copies;
    metric->label_count = count;
    metric->value = value;
}

static const char *number_text(struct listing *list, uint32_t number)
{
    char text[16];

    snprintf(text, sizeof(text), "%u", number);
    return arena_text(&list->arena, text);
}

static void add_of_rank(struct listing *list, const struct rank_totals *totals, const char *cause,
                        double value)
{
    const struct rankscope_label labels[] = {{"training_job", totals->job},
                                             {"uid", number_text(list, totals->uid)},
                                             {"rank", number_text(list, totals->rank)},
                                             {"cause", cause}};

    add(list, labels, COUNT_OF(labels) - !cause, value);
}

/* NOLINTBEGIN(bugprone-macro-parentheses): `rank` is being declared. */
#define OF_EACH_RANK(list, name, help, condition, value)                                           \
    do {                                                                                           \
        declare(list, name, help);                                                                 \
        TABLE_EACH(rank_totals, rank, publisher_totals((list)->publisher))                         \
            if (condition)                                                                         \
                add_of_rank(list, rank, NULL, (double)(value));                                    \
    } while (0)
/* NOLINTEND(bugprone-macro-parentheses) */

static void add_stalls(struct listing *list, const struct rank_totals *totals)
{
    double causes_ns[CAUSE_COUNT] = {0};
    bool is_stall[CAUSE_COUNT] = {0};

    for (int share = 0; share < SHARE_PEERS; share++) {
        causes_ns[share_words[share].cause] += totals->shares_ns[share];
        is_stall[share_words[share].cause] |= share > SHARE_KERNELS || share == SHARE_SLEEP;
    }
    for (int cause = 0; cause < CAUSE_COUNT; cause++)
        if (is_stall[cause])
            add_of_rank(list, totals, cause_table[cause].name, SECONDS(causes_ns[cause]));
}

static void add_ranks(struct listing *list)
{
    int64_t now_ns = monotonic_ns();

    OF_EACH_RANK(list, "rankscope_rank_running",
                 "1 while the rank's process lives; more if several step under its name.", true,
                 MAX(rank->stepping, rank->is_running ? 1U : 0U));
    OF_EACH_RANK(list, "rankscope_steps_total", "Steps that have ended.", true, rank->steps);
    OF_EACH_RANK(list, "rankscope_lost_steps_total",
                 "Steps that ended, and were lost before they could be counted.", true,
                 rank->lost_steps);
    OF_EACH_RANK(list, "rankscope_step_seconds_total", "The length of the steps that have ended.",
                 true, SECONDS(rank->wall_ns));
    OF_EACH_RANK(list, "rankscope_last_step_seconds", "The length of the latest step.", rank->steps,
                 SECONDS(rank->last_wall_ns));
    OF_EACH_RANK(list, "rankscope_last_step_number", "The number of the latest step.", rank->steps,
                 rank->step);
    OF_EACH_RANK(list, "rankscope_last_step_age_seconds", "The time since the latest step ended.",
                 rank->steps && rank->is_running, SECONDS(now_ns - rank->stepped_ns));
    OF_EACH_RANK(list, "rankscope_peer_wait_seconds_total",
                 "Time in steps spent waiting for other ranks.", true,
                 SECONDS(rank->shares_ns[SHARE_PEERS]));
    OF_EACH_RANK(list, "rankscope_kernel_seconds_total",
                 "Time in steps in which its device ran kernels.", true,
                 SECONDS(rank->shares_ns[SHARE_KERNELS]));
    declare(list, "rankscope_stall_seconds_total",
            "Time in steps in which the training thread was held up.");
    TABLE_EACH(rank_totals, rank, publisher_totals(list->publisher))
        add_stalls(list, rank);
    OF_EACH_RANK(list, "rankscope_records_total", "Records taken.", true, rank->records);
    OF_EACH_RANK(list, "rankscope_lost_records_total", "Records lost on the way.", true,
                 rank->lost);
}

/* Whether it is a hang or a death, or a slowdown of the last minute or the last three steps. */
static bool finding_is_active(const struct finding *finding)
{
    const struct judged_job *job = finding->job;
    size_t after = finding->end_index ? job->step_count - finding->end_index : 0;

    if (finding->outcome != OUTCOME_SLOW || !job->step_count)
        return true;
    return !job->stepping[0]->exit.kind && job->stepping[0]->has_open_step &&
           (after <= ACTIVE_STEPS || job_row(job, 0, job->step_count - after)->start_ns >
                                         job->stepping[0]->last_ns - ACTIVE_NS);
}

static bool have_same_labels(const struct finding *a, const struct finding *b)
{
    return a->outcome == b->outcome && a->cause == b->cause &&
           a->job->ranks[0]->trainer.uid == b->job->ranks[0]->trainer.uid && !a->rank == !b->rank &&
           (!a->rank || a->rank->trainer.rank == b->rank->trainer.rank);
}

/* Two stretches of steps, or two attempts, may have the same finding. The gravest comes first. */
static bool is_repeat(const struct verdict *verdict, const struct finding *finding)
{
    for (const struct finding *other = verdict->findings.data; other < finding; other++)
        if (have_same_labels(other, finding) && finding_is_active(other))
            return true;
    return false;
}

static void add_findings(struct listing *list, const struct job_rows *job_rows)
{
    BUFFER_EACH(const struct finding, finding, &job_rows->verdict.findings) {
        const struct rankscope_label labels[] = {
            {"training_job", table_key(job_rows)},
            {"uid", number_text(list, finding->job->ranks[0]->trainer.uid)},
            {"rank", finding->rank ? number_text(list, finding->rank->trainer.rank) : "none"},
            {"cause", cause_table[finding->cause].name},
            {"verdict", outcome_names[finding->outcome]},
        };

        if (finding_is_active(finding) && !is_repeat(&job_rows->verdict, finding))
            add(list, labels, COUNT_OF(labels), SECONDS(finding->cost_ns));
    }
}

/* Two runs of one user may be paused at once, and must give one series. */
static bool is_first_pause_of_user(const struct verdict *verdict, const struct judged_job *job)
{
    BUFFER_EACH(struct judged_job *const, other, &verdict->jobs)
        if ((*other)->is_paused && (*other)->ranks[0]->trainer.uid == job->ranks[0]->trainer.uid)
            return *other == job;
    return false;
}

static void add_pauses(struct listing *list, const struct job_rows *job_rows)
{
    BUFFER_EACH(struct judged_job *const, job, &job_rows->verdict.jobs) {
        const struct rankscope_label labels[] = {
            {"training_job", table_key(job_rows)},
            {"uid", number_text(list, (*job)->ranks[0]->trainer.uid)},
        };

        if (is_first_pause_of_user(&job_rows->verdict, *job))
            add(list, labels, COUNT_OF(labels), 1);
    }
}

static void add_one(struct listing *list, const char *name, const char *help, double value)
{
    declare(list, name, help);
    add(list, NULL, 0, value);
}

static uint64_t resident_bytes(void)
{
    char pages[128];

    proc_read(getpid(), 0, "statm", pages, sizeof(pages));
    const char *second = strchr(pages, ' ');
    return second ? strtoull(second, NULL, 10) * (uint64_t)getpagesize() : 0;
}

static void add_monitor(struct listing *list)
{
    const struct service *service = publisher_service(list->publisher);
    const struct registry *registry = service->registry;
    const struct trainer *trainer;
    size_t running = 0;

    DL_FOREACH(registry->trainers, trainer)
        running += !trainer->exited_ns;
    declare(list, "rankscope_build_info", "1, with the monitor's version.");
    add(list, &(struct rankscope_label){"version", RANKSCOPE_VERSION}, 1, 1);
    add_one(list, "rankscope_trainers", "Trainers that are running.", (double)running);
    add_one(list, "rankscope_listed_ranks", "Ranks that have metrics, of at most 4096.",
            (double)table_count(publisher_totals(list->publisher)));
    add_one(list, "rankscope_kernel_events_available", "1 if the probes are loaded.",
            !kernel_why_missing(service->kernel));
    add_one(list, "rankscope_store_bytes", "What the flight recorder holds.",
            (double)registry->store.used_bytes);
    add_one(list, "rankscope_store_limit_bytes", "What the flight recorder may hold.",
            (double)registry->store.limit_bytes);
    add_one(list, "rankscope_step_table_bytes", "What the step table holds.",
            (double)publisher_table_bytes(list->publisher));
    add_one(list, "rankscope_monitor_uptime_seconds",
            "The monitor's age when these metrics were brought up to date.",
            service->started_ns ? SECONDS(monotonic_ns() - service->started_ns) : 0);
    add_one(list, "rankscope_monitor_cpu_seconds_total", "CPU time of the monitor's process.",
            SECONDS(clock_ns(CLOCK_PROCESS_CPUTIME_ID)));
    add_one(list, "rankscope_monitor_resident_bytes", "Resident memory of the monitor's process.",
            (double)resident_bytes());
}

static void add_clickhouse_sink(struct listing *list, const struct sink_counts *sink)
{
    if (!sink)
        return;
    add_one(list, "rankscope_clickhouse_sent_rows_total", "Rows that ClickHouse has taken.",
            (double)sink->sent);
    add_one(list, "rankscope_clickhouse_spooled_rows", "Rows that wait for it.",
            (double)sink->spooled);
    add_one(list, "rankscope_clickhouse_refused_rows", "Those of them that it has refused.",
            (double)sink->refused);
    add_one(list, "rankscope_clickhouse_dropped_rows_total", "Rows that were given up.",
            (double)sink->dropped);
}

bool metrics_report(const struct publisher *publisher, rankscope_metrics_fn report, void *context)
{
    struct listing list = {.publisher = publisher};

    arena_init(&list.arena, ARENA_BYTES);
    add_ranks(&list);
    declare(&list, "rankscope_finding_cost_seconds", "What the job has lost to an active finding.");
    TABLE_EACH(job_rows, job_rows, publisher_by_job(publisher))
        add_findings(&list, job_rows);
    declare(&list, "rankscope_job_paused",
            "1 while a step is overdue because a rank here saves, evaluates or prepares data.");
    TABLE_EACH(job_rows, job_rows, publisher_by_job(publisher))
        add_pauses(&list, job_rows);
    add_monitor(&list);
    add_clickhouse_sink(&list, publisher_sink_counts(publisher));
    if (!list.is_out_of_memory)
        report(context, list.metrics.data, BUFFER_COUNT(&list.metrics, struct rankscope_metric));
    buffer_free(&list.metrics);
    arena_release(&list.arena);
    return !list.is_out_of_memory;
}
