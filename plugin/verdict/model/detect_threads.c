/*
 * Finds ranks that have always taken the CPUs from each other, because of how they were started:
 * with too many threads, or all bound to one CPU. Ranks that only share a small machine are
 * healthy.
 */
#include "plugin/verdict/private.h"
#include "plugin/verdict/window.h"

static double number_of(const struct rank_steps *rank, const char *fact)
{
    return strtod(rank_steps_fact(rank, fact) ?: "0", NULL);
}

/* What the job's ranks on one host ask of it. */
struct demand {
    struct entry entry; /* by host */
    double threads, ranks;
    const char *only_cpu; /* that all of them are bound to, or NULL */
};

static bool sum_demands(const struct judged_job *job, struct table *hosts)
{
    for (size_t r = 0; r < job->stepping_count; r++) {
        const struct rank_steps *rank = job->stepping[r];
        const char *host = rank->trainer.host, *cpu = rank_steps_fact(rank, FACT_ONLY_CPU);
        struct demand *demand = table_get(hosts, host, strlen(host), sizeof(*demand), SIZE_MAX);

        if (!demand)
            return false;
        bool is_alike =
            cpu && (!demand->ranks || (demand->only_cpu && !strcmp(cpu, demand->only_cpu)));
        demand->only_cpu = is_alike && number_of(rank, FACT_CPUS) == 1 ? cpu : NULL;
        demand->threads += number_of(rank, FACT_THREADS);
        demand->ranks++;
    }
    return true;
}

static bool is_crowded(const struct rank_steps *rank, const struct table *hosts)
{
    const struct demand *demand = table_find(hosts, rank->trainer.host, strlen(rank->trainer.host));

    if (demand->only_cpu && demand->ranks > 1)
        return true;
    return number_of(rank, FACT_THREADS) > 1 && number_of(rank, FACT_CPUS) &&
           demand->threads >= 2 * number_of(rank, FACT_CPUS);
}

struct waits {
    double ns, wall_ns;
    size_t count, first, last;
};

static struct waits sum_waits(const struct judged_job *job, size_t rank)
{
    struct waits waits = {0};

    for (size_t s = 0; s < job->step_count; s++) {
        const struct step_row *row = job_row(job, rank, s);

        if (job->uses[s] != STEP_JUDGED || !row_is_in_window(job->stepping[rank], row))
            continue;
        waits.ns += row->shares[SHARE_OWN_CPU] + row->shares[SHARE_JOB_CPU];
        waits.wall_ns += (double)row->wall_ns;
        waits.first = waits.count++ ? waits.first : s;
        waits.last = s;
    }
    return waits;
}

static void describe(struct verdict *verdict, struct finding *finding, size_t rank,
                     const struct waits *waits)
{
    const struct judged_job *job = finding->job;
    const struct step_row *first = job_row(job, rank, waits->first);
    const struct step_row *last = job_row(job, rank, waits->last);
    double count = (double)waits->count;

    finding->rank = finding->culprit_rank = job->stepping[rank];
    finding->cost_ns = finding->gain_ns = whole_ns(waits->ns);
    finding_set_steps(finding, first, last);
    finding->first_index = waits->first;
    finding->end_index = waits->last + 1;
    finding->headline = verdict_printf(verdict, "%s of each step of %s, in all steps",
                                       TIME(waits->ns / count), TIME(waits->wall_ns / count));
    finding->who = text_of_blamed(verdict, finding);
    finding->evidence =
        verdict_printf(verdict, "waited %s a step for a CPU that the job's own threads held%s",
                       TIME(waits->ns / count), text_of_threads(finding->rank).text);
}

static bool has_contention(const struct verdict *verdict, const struct judged_job *job)
{
    BUFFER_EACH(const struct finding, finding, &verdict->findings)
        if (finding->job == job && finding->cause == CAUSE_CPU_CONTENTION)
            return true;
    return false;
}

void detect_crowded_cpus(struct verdict *verdict, const struct judged_job *job)
{
    struct finding finding = {.job = job, .outcome = OUTCOME_SLOW, .cause = CAUSE_CPU_CONTENTION};
    struct table hosts = {0};
    struct waits worst = {0};
    size_t worst_rank = 0;
    bool may_find = !has_contention(verdict, job) && sum_demands(job, &hosts);

    for (size_t r = 0; may_find && r < job->stepping_count; r++) {
        const struct waits waits =
            is_crowded(job->stepping[r], &hosts) ? sum_waits(job, r) : (struct waits){0};

        if (waits.count < LASTING_STEPS || waits.ns < LEAST_CROWDED_SHARE * waits.wall_ns)
            continue;
        verdict_append(verdict, &finding.ranks, &job->stepping[r]->trainer.rank, sizeof(uint32_t));
        if (waits.ns > worst.ns) {
            worst = waits;
            worst_rank = r;
        }
    }
    table_clear(&hosts);
    if (!finding.ranks.size)
        return;
    finding.hits_every_rank =
        job->stepping_count > 1 && BUFFER_COUNT(&finding.ranks, uint32_t) == job->stepping_count;
    describe(verdict, &finding, worst_rank, &worst);
    verdict_add(verdict, &finding);
}
