/* Sums sites by function and by line. Ranks have sites of their own, so these are matched by text.
 */
#include "plugin/verdict/model/profile.h"

#include <math.h>

static bool is_wanted(const struct profile *profile, const struct contribution *item)
{
    const struct contributor *site = item->contributor;

    if (!(profile->types & SAMPLES_OF(item->type)))
        return false;
    if (profile->root && strncmp(site->site, profile->root, strlen(profile->root)) != 0)
        return false;
    return profile->state == IN_ANY_STATE || (profile->state == WHILE_ASLEEP) == !!*site->wait_kind;
}

static void add_samples(struct samples *sum, struct samples more)
{
    sum->ns += more.ns;
    sum->squares += more.squares;
}

/* A sample stands for the time since the last, which may be mostly before the profile's rows. */
static struct samples samples_of(const struct profile *profile, const struct contribution *item)
{
    double count = MAX(item->count, 1), weight_ns = MIN(item->ns / count, profile->rank_ns);

    return (struct samples){count * weight_ns, count * weight_ns * weight_ns};
}

void profile_add_row(struct profile *profile, const struct rank_steps *rank,
                     const struct step_row *row)
{
    step_phases_add_host_row(&profile->phases, rank, row);
    profile->rank_ns =
        (profile->rank == rank ? profile->rank_ns : 0) + (double)MAX(row->wall_ns, 1);
    profile->rank = rank;
    EACH_CONTRIBUTION(item, rank, row) {
        if (!contribution_is_sample(item->type))
            continue;
        const struct samples samples = samples_of(profile, item);
        size_t type = item->type - CONTRIBUTION_SAMPLE;

        add_samples(&profile->all[type], samples);
        if (!is_wanted(profile, item))
            continue;
        struct profile_site *sum =
            table_get(&profile->sites, &item->contributor, sizeof(void *), sizeof(*sum), SIZE_MAX);
        profile->is_out_of_memory |= !sum;
        if (!sum)
            return;
        sum->site = item->contributor;
        add_samples(&sum->by_type[type], samples);
    }
}

void profile_add_steps(struct profile *profile, const struct judged_job *job, size_t rank,
                       size_t first, size_t end)
{
    for (size_t s = first; s < end; s++)
        if (job->uses[s] == STEP_JUDGED)
            profile_add_row(profile, job->stepping[rank], job_row(job, rank, s));
}

static bool is_of_training(size_t type)
{
    return type <= PHASE_BETWEEN;
}

static double sampled_ns(const struct profile *profile)
{
    double ns = 0;

    for (size_t type = 0; is_of_training(type); type++)
        ns += profile->all[type].ns;
    return ns;
}

bool profile_has_samples(const struct profile *profile)
{
    return sampled_ns(profile) > 0;
}

/* The time in a mean row that all samples of a type stand for. `type` counts from the first. */
static double type_ns(const struct profile *profile, size_t type)
{
    const struct step_phases *phases = &profile->phases;
    double ns = profile->all[type].ns;

    if (type == PHASE_BETWEEN && step_phases_outside_ns(phases) > 0)
        return step_phases_outside_ns(phases);
    if (type < PHASE_BETWEEN && phases->ns[type] > 0)
        return step_phases_mean_ns(phases, type);
    if (profile_has_samples(profile) && step_phases_step_ns(phases) > 0)
        return step_phases_step_ns(phases) * ns / sampled_ns(profile);
    return ns / (double)MAX(phases->row_count, 1);
}

double profile_site_ns(const struct profile *profile, const struct profile_site *site)
{
    double ns = 0;

    for (size_t type = 0; type < SAMPLE_TYPE_COUNT; type++)
        if (site->by_type[type].ns > 0)
            ns += type_ns(profile, type) * site->by_type[type].ns / profile->all[type].ns;
    return ns;
}

void profile_free(struct profile *profile)
{
    table_clear(&profile->sites);
}

/* Without a frame of the job's own, the innermost stands for the stack. */
static struct stack_frame frame_of(const struct contributor *site)
{
    struct stack_frame frame = {.text = "", .file = ""};

    if (!stack_find_own(site->site, &frame))
        for (const char *at = site->site; stack_next_frame(&at, &frame);)
            continue;
    return frame;
}

/* Two runs, or two hosts, may have the same file in different folders. */
static error_text function_key(const struct stack_frame *frame)
{
    const char *slash = memrchr(frame->file, '/', (size_t)frame->file_length);
    const char *name = slash ? slash + 1 : frame->file;
    error_text key;

    error_format(&key, "%.*s %.*s", frame->function_length, frame->text,
                 (int)(frame->file + frame->file_length - name), name);
    return key;
}

typedef error_text (*part_fn)(const struct contributor *site, const struct stack_frame *frame);

static error_text line_key(const struct contributor *site, const struct stack_frame *frame)
{
    error_text key;

    error_format(&key, "%u", frame->line);
    return key;
}

static error_text call_key(const struct contributor *site, const struct stack_frame *frame)
{
    const char *at = frame->text + frame->length;
    struct stack_frame callee = {.text = ""};
    error_text key;

    at += *at == ';';
    stack_next_frame(&at, &callee);
    error_format(&key, "%s %.*s", site->wait_kind, callee.function_length, callee.text);
    return key;
}

struct comparing {
    const struct profile *profiles[2]; /* the second may be NULL */
    const char *function;              /* if set, it is divided by `part` */
    part_fn part;
};

static bool add_side(const struct comparing *comparing, int side, struct table *changes)
{
    TABLE_EACH(profile_site, sum, &comparing->profiles[side]->sites) {
        const struct stack_frame frame = frame_of(sum->site);
        error_text key = function_key(&frame);

        if (comparing->function && strcmp(key.text, comparing->function) != 0)
            continue;
        if (comparing->function)
            key = comparing->part(sum->site, &frame);
        struct code_change *change =
            table_get(changes, key.text, strlen(key.text), sizeof(*change), SIZE_MAX);
        if (!change)
            return false;
        double ns = profile_site_ns(comparing->profiles[side], sum);
        if (!change->site || (ns > change->site_ns && (!side || !change->ns[0]))) {
            change->site = sum->site;
            change->site_ns = ns;
        }
        change->ns[side] += ns;
        for (size_t type = 0; type < SAMPLE_TYPE_COUNT; type++)
            add_samples(&change->by_type[side][type], sum->by_type[type]);
    }
    return true;
}

/* Kish's effective sample size: so many samples of equal weight would say as much. */
static double effective_count(const struct samples *samples)
{
    return samples->squares > 0 ? samples->ns * samples->ns / samples->squares : 0;
}

/*
 * Within a phase, as in a test of two proportions. Other threads' samples are Poisson counts. If
 * the function's own samples are the heavy ones, the variance that they show is larger, and is
 * used.
 */
static double find_variance(const struct comparing *comparing, const struct code_change *change,
                            size_t type)
{
    double own_count = 0, all_count = 0, pooled = 0, observed = 0;
    int sides = comparing->profiles[1] ? 2 : 1;

    for (int side = 0; side < sides; side++) {
        const struct samples *all = &comparing->profiles[side]->all[type];

        all_count += effective_count(all);
        own_count += effective_count(all) * change->by_type[side][type].ns / MAX(all->ns, 1);
    }
    double share = (own_count + 1) / (all_count + 2);
    for (int side = 0; own_count > 0 && side < sides; side++) {
        const struct samples *all = &comparing->profiles[side]->all[type];
        const struct samples *own = &change->by_type[side][type];
        double square = pow(type_ns(comparing->profiles[side], type), 2);

        if (!all->ns) {
            pooled += square * share * share;
            continue;
        }
        double its_share = is_of_training(type) ? own->ns / all->ns : 0;
        pooled += square * share * (is_of_training(type) ? 1 - share : 1) / effective_count(all);
        observed += square / pow(all->ns, 2) *
                    (own->squares * pow(1 - its_share, 2) +
                     (all->squares - own->squares) * pow(its_share, 2));
    }
    return MAX(pooled, observed);
}

static bool compare(struct comparing comparing, struct table *changes)
{
    if (!add_side(&comparing, 0, changes) ||
        (comparing.profiles[1] && !add_side(&comparing, 1, changes)))
        return false;
    TABLE_EACH(code_change, change, changes)
        for (size_t type = 0; type < SAMPLE_TYPE_COUNT; type++)
            change->variance += find_variance(&comparing, change, type);
    return true;
}

bool profiles_compare(const struct profile *profile, const struct profile *other,
                      struct table *functions)
{
    return compare((struct comparing){.profiles = {profile, other}}, functions);
}

bool profiles_compare_calls(const struct profile *profile, const struct profile *other,
                            const struct code_change *function, struct table *calls)
{
    return compare((struct comparing){{profile, other}, table_key(function), call_key}, calls);
}

/* A large function differs by chance too, so each is ranked by its excess less a standard error. */
static const struct code_change *find_surest(const struct table *changes)
{
    const struct code_change *found = NULL;
    double most_ns = -INFINITY;

    TABLE_EACH(code_change, change, changes) {
        double excess_ns = change->ns[0] - change->ns[1];
        double sure_ns = MAX(excess_ns - sqrt(change->variance), excess_ns / 100);

        if (excess_ns > 0 && sure_ns > most_ns) {
            most_ns = sure_ns;
            found = change;
        }
    }
    return found;
}

const struct contributor *profile_find_excess(const struct profile *profile,
                                              const struct profile *other)
{
    struct table functions = {0}, lines = {0};
    const struct code_change *function =
        profiles_compare(profile, other, &functions) ? find_surest(&functions) : NULL;
    const struct code_change *line =
        function &&
                compare((struct comparing){{profile, other}, table_key(function), line_key}, &lines)
            ? find_surest(&lines)
            : NULL;
    const struct contributor *site = line ? line->site : NULL;

    table_clear(&functions);
    table_clear(&lines);
    return site;
}

static void add_callers(const struct contributor *site, double ns, struct table *callers)
{
    struct stack_frame frame, innermost;
    const char *at = site->site;

    if (!stack_find_own(at, &innermost))
        return;
    for (int depth = 0; stack_next_frame(&at, &frame) && frame.text <= innermost.text; depth++) {
        const error_text key = function_key(&frame);
        struct caller *caller =
            frame_is_own(&frame)
                ? table_get(callers, key.text, strlen(key.text), sizeof(*caller), SIZE_MAX)
                : NULL;

        if (!caller || caller->last_site == site) /* as in a recursion */
            continue;
        caller->last_site = site;
        caller->ns += ns;
        if (ns <= caller->site_ns)
            continue;
        caller->site = site;
        caller->site_ns = ns;
        caller->depth = depth;
        caller->length = (int)(frame.text - site->site) + frame.length;
    }
}

struct caller profile_find_caller(const struct profile *profile, double least_ns)
{
    struct table callers = {0};
    struct caller found = {0};

    TABLE_EACH(profile_site, sum, &profile->sites)
        add_callers(sum->site, profile_site_ns(profile, sum), &callers);
    TABLE_EACH(caller, caller, &callers)
        if (caller->ns >= least_ns &&
            ORDER_BY(ORDER(caller->depth, found.depth), ORDER(caller->ns, found.ns)) > 0)
            found = *caller;
    table_clear(&callers);
    return found;
}

struct place place_of(const struct contributor *who)
{
    if (!who)
        return (struct place){0};
    bool has_wait = *who->wait_kind && strcmp(who->wait_kind, WAIT_OTHER) != 0;
    return (struct place){.stack = who->site ? who->site : who->python_stack,
                          .wait_kind = has_wait ? who->wait_kind : NULL,
                          .wait_name = who->wait_name,
                          .mount = who->mount};
}
