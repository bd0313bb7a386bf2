/* Gathers what was observed of a slowdown, settles its cause, and makes the finding. */
#include "plugin/verdict/model/slowdowns.h"

static double mean_share_ns(const struct search *search, size_t rank, enum share share,
                            size_t first, size_t end)
{
    double sum_ns = 0;

    for (size_t i = first; i < end; i++)
        sum_ns += search_row(search, rank, i)->shares[share];
    return sum_ns / (double)MAX(end - first, 1);
}

static const struct role *role_of(const struct judged_job *job, uint32_t rank)
{
    return &job->roles[job->rank_roles[rank]];
}

/* The median of the ranks of its role that the slowdown does not have. */
static double find_peers_ns(const struct search *search, const struct slowdown *slow)
{
    size_t count = 0;

    BUFFER_EACH(const uint32_t, rank, &role_of(search->job, slow->worst)->members)
        if (!slowdown_has_member(slow, *rank))
            search->values[count++] =
                mean_share_ns(search, *rank, slow->share, slow->stretch.first, slow->stretch.end);
    return count ? median_of(search->values, count) : -1;
}

/* The same kernels take longer on a slow device. More of them are more work. */
static void count_kernels(const struct search *search, const struct inquiry *inquiry,
                          struct evidence *evidence)
{
    const struct slowdown *slow = evidence->slow;
    const struct baseline *base = &search->baselines[slow->worst];
    double kernels = 0, usual = 0;

    for (size_t i = 0; i < inquiry->row_count; i++)
        kernels += inquiry->rows[i]->kernels / (double)inquiry->row_count;
    for (size_t i = 0; i < inquiry->other_count; i++)
        usual += inquiry->other_rows[i]->kernels / (double)inquiry->other_count;
    for (size_t i = 0; !inquiry->other_count && base->peer != NO_INDEX && i < search->count; i++)
        usual += search_row(search, base->peer, i)->kernels / (double)search->count;
    if (!usual ||
        kernels / usual - 1 < inquiry->excess_ns / MAX(base->shares[SHARE_KERNELS], 1) / 2)
        return;
    evidence->source.cause = CAUSE_MORE_WORK;
    evidence->kernels = kernels;
    evidence->usual_kernels = usual;
}

/* Whether most of its waits for the loader are in steps that start the workers. */
static bool restarts_workers(const struct inquiry *inquiry)
{
    double ns = 0;

    for (size_t i = 0; i < inquiry->row_count; i++) {
        const struct step_row *row = inquiry->rows[i];

        ns += row_find_range(inquiry->rank, row, DOMAIN_LOOP, LOOP_WORKERS_START).count
                  ? row->shares[SHARE_DATA]
                  : -row->shares[SHARE_DATA];
    }
    return ns > 0;
}

/* Of a fault that comes every few steps, only those steps are looked at. */
static void trace_source(const struct search *search, struct evidence *evidence)
{
    const struct slowdown *slow = evidence->slow;
    const struct stretch *stretch = &slow->stretch;
    const struct step_row **rows = calloc(search->count, sizeof(void *));
    struct inquiry inquiry = {
        .rank = search->job->stepping[slow->worst], .rows = rows, .share = slow->share};
    double base_ns = search->baselines[slow->worst].shares[slow->share], other_ns = 0;

    search->verdict->is_out_of_memory |= !rows;
    if (!rows)
        return;
    evidence->own_ns = 0;
    for (size_t i = 0; i < search->count; i++) {
        const struct step_row *row = search_row(search, slow->worst, i);

        if (i >= stretch->first && i < stretch->end &&
            (!stretch->period || slow->excess_ns[i - stretch->first] >= stretch->hit_ns / 4)) {
            rows[inquiry.row_count++] = row;
            evidence->own_ns += row->shares[slow->share];
        } else {
            rows[search->count - ++inquiry.other_count] = row;
            other_ns += row->shares[slow->share];
        }
    }
    evidence->own_ns /= (double)MAX(inquiry.row_count, 1);
    other_ns /= (double)MAX(inquiry.other_count, 1);
    inquiry.excess_ns = MAX(evidence->own_ns - base_ns, 1);
    /* A few steps at the edge of a slowdown that fills the trace show nothing of a better time. */
    if (inquiry.other_count < SEVERAL || other_ns > evidence->own_ns - inquiry.excess_ns / 2)
        inquiry.other_count = 0;
    inquiry.other_rows = rows + search->count - inquiry.other_count;
    evidence->earlier_ns = inquiry.other_count ? other_ns : -1;
    search->verdict->is_out_of_memory |= !source_find(&inquiry, &evidence->source);
    if (slow->share == SHARE_KERNELS)
        count_kernels(search, &inquiry, evidence);
    places_find(search, &inquiry, evidence);
    evidence->restarts_workers = slow->share == SHARE_DATA && restarts_workers(&inquiry);
    free(rows);
}

static void list_members(struct search *search, const struct slowdown *slow,
                         struct finding *finding)
{
    const struct judged_job *job = search->job;

    BUFFER_EACH(const uint32_t, rank, &slow->members)
        verdict_append(search->verdict, &finding->ranks, &job->stepping[*rank]->trainer.rank,
                       sizeof(uint32_t));
    finding->hits_every_rank = job->stepping_count > 1 && slowdown_is_on_all(search, slow);
}

static void gather_for_ranks(struct search *search, struct evidence *evidence,
                             struct finding *finding)
{
    const struct slowdown *slow = evidence->slow;

    finding->rank = search->job->stepping[slow->worst];
    list_members(search, slow, finding);
    evidence->peers_ns = find_peers_ns(search, slow);
    for (int share = 0; share < SHARE_PEERS; share++) {
        evidence->shares_ns[share] =
            mean_share_ns(search, slow->worst, share, slow->stretch.first, slow->stretch.end);
        evidence->excess_ns[share] =
            evidence->shares_ns[share] - search->baselines[slow->worst].shares[share];
    }
    trace_source(search, evidence);
    finding_take_source(finding, &evidence->source);
    /* Without kernel events, the samples still show a sleep. It could be one for a device. */
    if (slow->share == SHARE_UNSEEN && evidence->place.wait_kind && !search->has_unwatched_devices)
        finding->cause = CAUSE_BLOCKED;
    search->verdict->is_out_of_memory |= !waiters_count(search, slow, finding);
}

static void gather_for_worker(struct search *search, struct evidence *evidence,
                              struct finding *finding)
{
    finding->rank = search->job->stepping[evidence->slow->worst];
    list_members(search, evidence->slow, finding);
    finding_blame(finding, evidence->slow->worker);
}

/* In a job that was not read whole, the sums know all of a role's ranks. */
static void list_roles(struct search *search, const struct slowdown *slow, struct finding *finding)
{
    const struct judged_job *whole = sums_job(search->verdict);

    list_members(search, slow, finding);
    if (!whole)
        return;
    bool *is_listed = calloc(whole->role_count, sizeof(bool));
    search->verdict->is_out_of_memory |= !is_listed;
    if (!is_listed)
        return;
    BUFFER_EACH(const uint32_t, number, &finding->ranks)
        if (job_find_rank(whole, *number) != NO_INDEX)
            is_listed[whole->rank_roles[job_find_rank(whole, *number)]] = true;
    finding->ranks.size = 0;
    for (size_t r = 0; r < whole->stepping_count; r++)
        if (is_listed[whole->rank_roles[r]])
            verdict_append(search->verdict, &finding->ranks, &whole->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
    free(is_listed);
}

static void gather_for_stage(struct search *search, struct evidence *evidence,
                             struct finding *finding)
{
    const struct slowdown *slow = evidence->slow;
    double sums_ns[2] = {0}, counts[2] = {0};

    for (uint32_t r = 0; r < search->job->stepping_count; r++) {
        bool is_long = slowdown_has_member(slow, r);

        sums_ns[is_long] += shares_work_ns(search->baselines[r].shares);
        counts[is_long]++;
    }
    evidence->own_ns = sums_ns[1] / MAX(counts[1], 1);
    evidence->peers_ns = sums_ns[0] / MAX(counts[0], 1);
    list_roles(search, slow, finding);
    if (finding->ranks.size == sizeof(uint32_t))
        finding->rank = search->job->stepping[slow->worst];
    search->verdict->is_out_of_memory |= !waiters_count(search, slow, finding);
}

static void gather_for_load(struct search *search, struct evidence *evidence,
                            struct finding *finding)
{
    const struct slowdown *slow = evidence->slow;
    double length = (double)stretch_length(&slow->stretch), sum_ns = 0;

    BUFFER_EACH(const uint32_t, rank, &slow->members)
        for (size_t i = slow->stretch.first; i < slow->stretch.end; i++)
            sum_ns += row_work_ns(search_row(search, *rank, i));
    size_t rank_count = BUFFER_COUNT(&slow->members, uint32_t);
    evidence->peers_ns = sum_ns / length / (double)rank_count;
    evidence->own_ns = evidence->peers_ns + slow->stretch.excess_ns / length;
    list_roles(search, slow, finding);
}

/* Its ranks are those that all the slow links have in common, or else those of any. */
static void gather_for_links(struct search *search, struct evidence *evidence,
                             struct finding *finding)
{
    const struct slowdown *slow = evidence->slow;
    const struct judged_job *job = search->job;
    struct link *const *links = search->graph.link_list.data;
    double link_count = (double)slow->named_count, least = 1;

    finding->group_name = links[slow->worst]->name;
    BUFFER_EACH(const uint32_t, rank, &links[slow->worst]->members)
        verdict_append(search->verdict, &finding->group_ranks, &job->stepping[*rank]->trainer.rank,
                       sizeof(uint32_t));
    memset(search->values, 0, job->stepping_count * sizeof(double));
    for (size_t i = 0; i < slow->named_count; i++)
        BUFFER_EACH(const uint32_t, rank,
                    &links[((const uint32_t *)slow->members.data)[i]]->members)
            least = ++search->values[*rank] == link_count ? link_count : least;
    for (size_t r = 0; r < job->stepping_count; r++)
        if (search->values[r] >= least)
            verdict_append(search->verdict, &finding->ranks, &job->stepping[r]->trainer.rank,
                           sizeof(uint32_t));
    evidence->link = links[slow->worst];
    evidence->earlier_ns = *(const double *)slow->usual_ns.data;
    evidence->own_ns =
        evidence->earlier_ns +
        (slow->stretch.period ? slow->stretch.hit_ns
                              : slow->stretch.excess_ns / (double)stretch_length(&slow->stretch));
}

static bool is_profiled(const struct search *search, size_t at)
{
    for (size_t r = 0; r < search->job->stepping_count; r++)
        if (search_row(search, r, at)->profiled_ns > 0)
            return true;
    return false;
}

/* It came with a profiler, and is time that a profiler can take. */
static bool is_profilers(const struct search *search, const struct slowdown *slow)
{
    const struct stretch *stretch = &slow->stretch;
    bool may_be = share_words[slow->share].is_noisy || slow->share == SHARE_KERNELS ||
                  slow->share == SHARE_IO || slow->share == SHARE_GIL || slow->share == SHARE_GC;
    double profiled_ns = 0;
    size_t others = 0;

    if (!may_be || slow->subject == SUBJECT_STAGE || slow->subject == SUBJECT_LOAD)
        return false;
    for (size_t i = 0; i < search->count; i++) {
        bool is_near = is_profiled(search, i) || (i && is_profiled(search, i - 1));

        others += !is_near;
        if (is_near && i >= stretch->first && i < stretch->end)
            profiled_ns += slow->excess_ns[i - stretch->first];
    }
    return others >= SEVERAL && profiled_ns >= STALL_SHARE * stretch->excess_ns;
}

/* How many steps the stretch's rows stand for, where older ones have been thinned out. */
static double count_steps(const struct search *search, const struct stretch *stretch)
{
    double count = (double)stretch_length(stretch);

    for (size_t s = search->steps[stretch->first] + 1; s <= search->steps[stretch->end - 1]; s++) {
        const struct step_row *row = job_row(search->job, 0, s),
                              *before = job_row(search->job, 0, s - 1);

        if (row->follows_dropped && row->number > before->number)
            count += (double)(row->number - before->number - 1);
    }
    return count;
}

static void gather_times(const struct search *search, struct evidence *evidence)
{
    const struct stretch *stretch = &evidence->slow->stretch;
    const struct series walls = search_series(search, search->walls_ns);
    size_t edge = MAX(1, (stretch->end - stretch->onset) / 16);

    evidence->step_ns = series_mean(series_part(walls, stretch->first, stretch->end));
    evidence->usual_ns = search->usual_ns;
    evidence->before_ns =
        stretch->first >= SEVERAL ? series_mean(series_part(walls, 0, stretch->first)) : -1;
    if (stretch->is_rising) {
        evidence->before_ns =
            series_median(series_part(walls, stretch->onset, stretch->onset + edge));
        evidence->after_ns = series_median(series_part(walls, stretch->end - edge, stretch->end));
    }
    evidence->is_going_on = stretch->end + MAX(SEVERAL, stretch->period) > search->count;
}

void evidence_add_finding(struct search *search, const struct slowdown *slow)
{
    static void (*const gatherers[])(struct search *, struct evidence *, struct finding *) = {
        [SUBJECT_RANKS] = gather_for_ranks,   [SUBJECT_LINKS] = gather_for_links,
        [SUBJECT_STAGE] = gather_for_stage,   [SUBJECT_LOAD] = gather_for_load,
        [SUBJECT_WORKER] = gather_for_worker, [SUBJECT_JOB] = NULL,
    };
    const struct stretch *stretch = &slow->stretch;
    size_t rank = slow->subject == SUBJECT_RANKS ? slow->worst : 0;
    const struct step_row *first = search_row(search, rank, stretch->onset);
    const struct step_row *last = search_row(search, rank, stretch->end - 1);
    double scale = count_steps(search, stretch) / (double)stretch_length(stretch);
    struct evidence evidence = {.verdict = search->verdict,
                                .slow = slow,
                                .phase = PHASE_COUNT,
                                .is_whole_job =
                                    search->is_whole_job || sums_have_all_ranks(search->verdict)};
    struct finding finding = {
        .job = search->job,
        .outcome = OUTCOME_SLOW,
        .cause = slow->cause,
        .cost_ns = whole_ns(scale * slow->cost_ns),
        .gain_ns = whole_ns(scale * MAX(0, slow->gain_ns)),
        .period_steps = stretch->period,
        .is_rising = stretch->is_rising,
        .first_index = search->steps[stretch->onset],
        .end_index = search->steps[stretch->end - 1] + 1,
    };

    finding_set_steps(&finding, first, last);
    gather_times(search, &evidence);
    if (gatherers[slow->subject])
        gatherers[slow->subject](search, &evidence, &finding);
    if (slow->subject == SUBJECT_STAGE || slow->subject == SUBJECT_LOAD ||
        slow->subject == SUBJECT_WORKER)
        evidence.place = places_find_largest(search, slow);
    finding.place = evidence.place;
    finding.is_outside_model = evidence.phase == PHASE_BETWEEN || evidence.phase == PHASE_OTHER;
    if (is_profilers(search, slow))
        finding.cause = CAUSE_PROFILER;
    explain_slowdown(search->verdict, &evidence, &finding);
    verdict_add(search->verdict, &finding);
}
