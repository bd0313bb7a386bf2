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

void profile_add_row(struct profile *profile, const struct rank_steps *rank,
                     const struct step_row *row)
{
    profile->row_count++;
    profile->wall_ns += (double)row->wall_ns;
    EACH_CONTRIBUTION(item, rank, row) {
        if (!contribution_is_sample(item->type))
            continue;
        profile->sampled_ns += SAMPLES_OF(item->type) & SAMPLES_OF_TRAINING ? item->ns : 0;
        if (!is_wanted(profile, item))
            continue;
        struct profile_site *sum =
            table_get(&profile->sites, &item->contributor, sizeof(void *), sizeof(*sum), SIZE_MAX);
        profile->is_out_of_memory |= !sum;
        if (!sum)
            return;
        sum->site = item->contributor;
        sum->ns += item->ns;
        sum->count += item->count;
    }
}

void profile_add_steps(struct profile *profile, const struct judged_job *job, size_t rank,
                       size_t first, size_t end)
{
    for (size_t s = first; s < end; s++)
        if (job->uses[s] == STEP_JUDGED)
            profile_add_row(profile, job->stepping[rank], job_row(job, rank, s));
}

double profile_scale(const struct profile *profile)
{
    if (!profile->row_count)
        return 0;
    return (profile->sampled_ns ? profile->wall_ns / profile->sampled_ns : 1) /
           (double)profile->row_count;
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

/* With `function`, it sums that one's lines. */
static bool add_side(const struct profile *profile, int side, const char *function,
                     struct table *changes)
{
    double scale = profile_scale(profile);

    TABLE_EACH(profile_site, sum, &profile->sites) {
        const struct stack_frame frame = frame_of(sum->site);
        error_text key = function_key(&frame);
        double ns = sum->ns * scale;

        if (function && strcmp(key.text, function) != 0)
            continue;
        if (function)
            error_format(&key, "%u", frame.line);
        struct function_change *change =
            table_get(changes, key.text, strlen(key.text), sizeof(*change), SIZE_MAX);
        if (!change)
            return false;
        if (!change->site || (sum->ns > change->site->ns && (!side || !change->ns[0])))
            change->site = sum;
        change->ns[side] += ns;
        change->variance += ns * ns / MAX(sum->count, 1);
    }
    return true;
}

static bool compare(const struct profile *profile, const struct profile *other,
                    const char *function, struct table *changes)
{
    return add_side(profile, 0, function, changes) &&
           (!other || add_side(other, 1, function, changes));
}

bool profiles_compare(const struct profile *profile, const struct profile *other,
                      struct table *functions)
{
    return compare(profile, other, NULL, functions);
}

/* A large function differs by chance too, so each is ranked by its excess less a standard error. */
static const struct function_change *find_surest(const struct table *changes)
{
    const struct function_change *found = NULL;
    double most_ns = -INFINITY;

    TABLE_EACH(function_change, change, changes) {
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
                                              const struct profile *other, double *excess_ns)
{
    struct table functions = {0}, lines = {0};
    const struct function_change *function =
        compare(profile, other, NULL, &functions) ? find_surest(&functions) : NULL;
    const struct function_change *line =
        function && compare(profile, other, table_key(function), &lines) ? find_surest(&lines)
                                                                         : NULL;
    const struct contributor *site = line ? line->site->site : NULL;

    *excess_ns = site ? function->ns[0] - function->ns[1] : 0;
    table_clear(&functions);
    table_clear(&lines);
    return site;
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
