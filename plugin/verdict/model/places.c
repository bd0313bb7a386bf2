/* Finds where in the job's code a slowdown's time went: the phase, the function and the line. */
#include "plugin/verdict/model/profile.h"
#include "plugin/verdict/model/slowdowns.h"
#include "plugin/verdict/model/step_phases.h"

/* The rows of a slowdown, and those that show what is usual. */
struct comparison {
    const struct search *search;
    const struct slowdown *slow;
    const struct inquiry *inquiry;
    uint32_t peer; /* whose rows in the same steps are the usual ones; or NO_INDEX */
};

typedef void (*row_fn)(void *sum, const struct rank_steps *rank, const struct step_row *row);

static void add_rows(const struct comparison *comparison, row_fn add, void *slow, void *usual)
{
    const struct inquiry *inquiry = comparison->inquiry;
    const struct stretch *stretch = &comparison->slow->stretch;
    const struct search *search = comparison->search;

    for (size_t i = 0; i < inquiry->row_count; i++)
        add(slow, inquiry->rank, inquiry->rows[i]);
    for (size_t i = 0; i < inquiry->other_count; i++)
        add(usual, inquiry->rank, inquiry->other_rows[i]);
    for (size_t i = stretch->first; comparison->peer != NO_INDEX && i < stretch->end; i++)
        add(usual, search->job->stepping[comparison->peer],
            search_row(search, comparison->peer, i));
}

static void add_to_profile(void *sum, const struct rank_steps *rank, const struct step_row *row)
{
    profile_add_row(sum, rank, row);
}

static void add_to_phases(void *sum, const struct rank_steps *rank, const struct step_row *row)
{
    step_phases_add_row(sum, rank, row);
}

/* `filter` is an empty profile. */
static const struct contributor *find_site(const struct comparison *comparison,
                                           struct profile filter)
{
    struct profile slow = filter, usual = filter;

    add_rows(comparison, add_to_profile, &slow, &usual);
    const struct contributor *site = profile_find_excess(&slow, &usual);
    comparison->search->verdict->is_out_of_memory |= slow.is_out_of_memory;
    profile_free(&slow);
    profile_free(&usual);
    return site;
}

static bool has_own_frame(const struct contributor *site)
{
    struct stack_frame frame;

    return site && stack_find_own(site->site, &frame);
}

/* For a trace without kernel events, which would say who ended the wait. */
static bool may_await_worker(const struct contributor *site)
{
    return !site || wait_is_for_another(site->wait_kind);
}

/* What the training thread waited for does the work. A worker may run only installed code. */
static struct place find_loader(const struct comparison *comparison, const struct source *source)
{
    const unsigned workers = SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER);
    const struct contributor *site =
        find_site(comparison, (struct profile){.types = workers, .root = WORKER_LOOP});
    const struct contributor *training = find_site(
        comparison, (struct profile){.types = SAMPLES_OF(sample_type_of_phase(PHASE_DATALOADER))});
    bool awaits_thread =
        source->awaited && source->awaited->pid == comparison->inquiry->rank->trainer.pid;

    /* It may wait, with no range, for a thread that fetches batches ahead. */
    if (!training && awaits_thread)
        training =
            find_site(comparison, (struct profile){.types = SAMPLES_OF(CONTRIBUTION_SAMPLE_OUTSIDE),
                                                   .state = WHILE_ASLEEP});
    if (!source->awaited && !may_await_worker(training))
        site = NULL;
    if (!site && source->awaited)
        site = find_site(comparison,
                         (struct profile){.types = awaits_thread
                                                       ? SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_THREAD)
                                                       : workers});
    struct place place = place_of(site);
    place.is_in_worker = site;
    if (has_own_frame(site))
        return place;
    struct place own = place_of(training);
    if (!site)
        return own;
    place.stack = own.stack ? own.stack : place.stack;
    return place;
}

/* A step's phases are exact, so a few samples in another phase cannot outweigh them. */
static struct place find_place(const struct comparison *comparison, const struct source *source,
                               enum phase phase)
{
    struct profile filter = {.types = SAMPLES_OF_TRAINING, .state = WHILE_RUNNING};

    if (phase != PHASE_COUNT)
        filter.types = SAMPLES_OF(sample_type_of_phase(phase));
    switch (comparison->slow->share) {
    case SHARE_DATA:
        return find_loader(comparison, source);
    case SHARE_GIL:
        filter.types = SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_THREAD);
        return place_of(find_site(comparison, filter));
    case SHARE_SLEEP:
    case SHARE_LOCK:
    case SHARE_IO:
        filter.state = WHILE_ASLEEP;
        break;
    case SHARE_UNSEEN:
    case SHARE_MAJOR_FAULTS:
        filter.state = IN_ANY_STATE;
        break;
    case SHARE_WORK:
    case SHARE_MINOR_FAULTS:
    case SHARE_GC:
        break;
    default: /* it would have hit any code */
        return (struct place){0};
    }
    const struct contributor *site = find_site(comparison, filter);
    /* Without the right to read a thread's system call, all its samples seem to run. */
    filter.state = IN_ANY_STATE;
    return place_of(site ? site : find_site(comparison, filter));
}

static enum phase find_phase(const struct comparison *comparison)
{
    struct step_phases slow = {0}, usual = {0};

    add_rows(comparison, add_to_phases, &slow, &usual);
    for (enum phase phase = 0; slow.has_passes && usual.row_count && phase < PHASE_COUNT; phase++)
        if (phase != PHASE_COMMUNICATION &&
            step_phases_mean_ns(&slow, phase) - step_phases_mean_ns(&usual, phase) >=
                PHASE_SHARE * comparison->inquiry->excess_ns)
            return phase;
    return PHASE_COUNT;
}

static uint32_t find_healthy_peer(const struct judged_job *job, const struct slowdown *slow)
{
    BUFFER_EACH(const uint32_t, rank, &job->roles[job->rank_roles[slow->worst]].members)
        if (!slowdown_has_member(slow, *rank))
            return *rank;
    return NO_INDEX;
}

/* A short wait with a time-out looks to Linux like one for the GIL. No Python thread holds that. */
static void tell_lock_from_gil(const struct comparison *comparison, struct evidence *evidence)
{
    const struct contributor *site = find_site(
        comparison, (struct profile){.types = SAMPLES_OF_TRAINING, .state = WHILE_ASLEEP});
    const struct contributor *holder = evidence->source.gil_holder;
    const char *innermost = site ? strrchr(site->site, ';') : NULL;

    if ((holder && holder->python_stack) || !innermost || !strstr(innermost, "threading.py)"))
        return;
    evidence->place = place_of(site);
    evidence->source =
        (struct source){.cause = CAUSE_BLOCKED, .is_per_step = evidence->source.is_per_step};
}

void places_find(const struct search *search, const struct inquiry *inquiry,
                 struct evidence *evidence)
{
    const struct slowdown *slow = evidence->slow;
    struct comparison comparison = {search, slow, inquiry, NO_INDEX};
    struct inquiry without_past = *inquiry;

    /* A few earlier steps have too few samples to say what was usual. */
    if (inquiry->other_count < MIN(LASTING_STEPS, inquiry->row_count))
        comparison.peer = find_healthy_peer(search->job, slow);
    if (comparison.peer != NO_INDEX) {
        without_past.other_count = 0;
        comparison.inquiry = &without_past;
    }
    enum phase phase = find_phase(&comparison);
    evidence->place = find_place(&comparison, &evidence->source, phase);
    if (slow->share == SHARE_GIL)
        tell_lock_from_gil(&comparison, evidence);
    if (evidence->place.stack || slow->share <= SHARE_LOCK)
        evidence->phase = phase;
    /* An optimizer's range also has the passes that it runs as a closure. */
    if (evidence->source.range && evidence->phase != PHASE_OPTIMIZER && evidence->place.stack &&
        !strcmp(evidence->source.range->name, phase_names[PHASE_OPTIMIZER]))
        evidence->source.range = NULL;
}

struct place places_find_largest(const struct search *search, const struct slowdown *slow)
{
    bool is_worker = slow->subject == SUBJECT_WORKER;
    struct profile profile = {.types = is_worker ? SAMPLES_OF(CONTRIBUTION_SAMPLE_OF_WORKER)
                                                 : SAMPLES_OF_TRAINING,
                              .state = is_worker ? IN_ANY_STATE : WHILE_RUNNING};

    profile_add_steps(&profile, search->job, slow->worst, search->steps[slow->stretch.first],
                      search->steps[slow->stretch.end - 1] + 1);
    struct place place = place_of(profile_find_excess(&profile, NULL));
    place.is_in_worker = is_worker;
    profile_free(&profile);
    return place;
}
