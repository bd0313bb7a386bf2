/* Makes, frees and copies a rank's steps, for callers that keep rows longer than the records. */
#include "plugin/verdict/steps/rank_steps.h"
#include "proto/record/frames.h"
#include "proto/util/text.h"

#include <ctype.h>

#define MAX_THREADS 65536
#define MAX_RANGES 1024
#define MAX_SITES 16384

struct rank_steps *rank_steps_new(const struct rankscope_trainer *trainer)
{
    struct rank_steps *rank = calloc(1, sizeof(*rank));

    if (!rank)
        return NULL;
    rank->tid = trainer->pid;
    rank->trainer = *trainer;
    rank->trainer.host = strdup(trainer->host);
    rank->trainer.job = strdup(trainer->job);
    if (rank->trainer.host && rank->trainer.job)
        return rank;
    rank_steps_free(rank);
    return NULL;
}

void contributor_free_stacks(struct contributor *thread)
{
    free(thread->python_stack);
    free(thread->python_name);
    free(thread->native_stack);
    free(thread->wait_name);
    free(thread->mount);
    thread->python_stack = thread->python_name = thread->native_stack = NULL;
    thread->wait_name = thread->mount = NULL;
}

bool text_replace(char **place, const char *text)
{
    if (!text || (*place && !strcmp(*place, text)))
        return true;
    free(*place);
    *place = strdup(text);
    return *place;
}

void rank_steps_free(struct rank_steps *rank)
{
    if (!rank)
        return;
    TABLE_EACH(contributor, thread, &rank->threads)
        contributor_free_stacks(thread);
    TABLE_EACH(contributor, site, &rank->sites)
        contributor_free_stacks(site);
    raised_free(&rank->exception);
    raised_free(&rank->worker_exception);
    buffer_free(&rank->facts);
    table_clear(&rank->sites);
    table_clear(&rank->threads);
    table_clear(&rank->ranges);
    communicators_free(&rank->communicators);
    buffer_free(&rank->steps);
    buffer_free(&rank->contributions);
    buffer_free(&rank->segments);
    free((char *)rank->trainer.host);
    free((char *)rank->trainer.job);
    free(rank);
}

struct contributor *rank_steps_get_thread(struct rank_steps *rank, uint32_t pid, uint32_t tid,
                                          const char *comm)
{
    struct contributor *thread =
        table_get(&rank->threads, &tid, sizeof(tid), sizeof(*thread), MAX_THREADS);

    if (!thread)
        return NULL;
    thread->pid = pid;
    thread->tid = tid;
    if (comm && *comm && strcmp(comm, thread->comm) != 0)
        text_repair(thread->comm, sizeof(thread->comm), comm);
    return thread;
}

/* "layer 3" and "layer 4" are one name, or a range that is named after its step would be rare. */
static size_t copy_without_digits(char *out, size_t size, const char *text)
{
    size_t used = 0;

    for (; *text && used < size - 1; text++)
        if (!isdigit((unsigned char)*text) || !isdigit((unsigned char)text[1]))
            out[used++] = isdigit((unsigned char)*text) ? (char)'N' : *text;
    out[used] = '\0';
    return used + 1;
}

struct contributor *rank_steps_get_range(struct rank_steps *rank, const char *domain,
                                         const char *name)
{
    char key[512];
    size_t domain_size = copy_without_digits(key, sizeof(key) / 4, domain);
    size_t size =
        domain_size + copy_without_digits(key + domain_size, sizeof(key) - domain_size, name);
    struct contributor *range = table_get(&rank->ranges, key, size, sizeof(*range), MAX_RANGES);

    if (range) {
        range->domain = table_key(range);
        range->name = range->domain + domain_size;
    }
    return range;
}

struct contributor *rank_steps_get_site(struct rank_steps *rank, const char *wait_kind,
                                        const char *stack)
{
    char key[sizeof(((struct contributor *)0)->wait_kind) + ABRIDGED_STACK_BYTES] = "";
    const size_t stack_at = sizeof(key) - ABRIDGED_STACK_BYTES;
    size_t length = strnlen(stack, ABRIDGED_STACK_BYTES - 1);

    memcpy(key, wait_kind, strnlen(wait_kind, stack_at - 1));
    memcpy(key + stack_at, stack, length);
    struct contributor *site =
        table_get(&rank->sites, key, stack_at + length, sizeof(*site), MAX_SITES);
    if (site) {
        memcpy(site->wait_kind, key, stack_at);
        site->site = (const char *)table_key(site) + stack_at;
    }
    return site;
}

static struct contributor *copy_site(struct rank_steps *rank, const struct contributor *from)
{
    struct contributor *site = rank_steps_get_site(rank, from->wait_kind, from->site);

    if (site && text_replace(&site->wait_name, from->wait_name))
        text_replace(&site->mount, from->mount);
    return site;
}

static struct contributor *copy_contributor(struct rank_steps *rank, const struct contributor *from)
{
    if (from->site)
        return copy_site(rank, from);
    struct contributor *who = from->name
                                  ? rank_steps_get_range(rank, from->domain, from->name)
                                  : rank_steps_get_thread(rank, from->pid, from->tid, from->comm);

    if (who) {
        who->is_own |= from->is_own;
        who->cpu = from->cpu;
        who->last_ns = MAX(who->last_ns, from->last_ns);
    }
    return who;
}

bool rank_steps_add_contribution(struct rank_steps *rank, struct step_row *row,
                                 const struct contribution *item)
{
    struct contribution copy = *item;

    copy.contributor = copy_contributor(rank, item->contributor);
    if (!row->contribution_count)
        row->first_contribution = (uint32_t)BUFFER_COUNT(&rank->contributions, struct contribution);
    if (!copy.contributor)
        return true;
    if (!buffer_append(&rank->contributions, &copy, sizeof(copy)))
        return false;
    row->contribution_count++;
    return true;
}

bool rank_steps_add_segment(struct rank_steps *rank, struct step_row *row,
                            const struct segment *segment, const char *comm_name)
{
    struct segment copy = *segment;

    copy.communicator = rank_steps_get_communicator(rank, comm_name);
    if (!row->segment_count)
        row->first_segment = (uint32_t)BUFFER_COUNT(&rank->segments, struct segment);
    if (!copy.communicator || row->segment_count == MAX_SEGMENTS_OF_ROW)
        return true;
    if (!buffer_append(&rank->segments, &copy, sizeof(copy)))
        return false;
    row->segment_count++;
    return true;
}

static bool copy_row(struct rank_steps *rank, struct step_row *row, const struct rank_steps *from,
                     const struct step_row *original, bool with_samples)
{
    bool ok = true;

    *row = *original;
    row->contribution_count = row->segment_count = 0;
    for (uint32_t i = 0; i < original->segment_count; i++) {
        const struct segment *segment = row_segments(from, original) + i;

        ok &= rank_steps_add_segment(rank, row, segment, table_key(segment->communicator));
    }
    EACH_CONTRIBUTION(item, from, original)
        if (with_samples || !contribution_is_sample(item->type))
            ok &= rank_steps_add_contribution(rank, row, item);
    return ok;
}

bool rank_steps_copy_rows(struct rank_steps *rank, const struct rank_steps *from, size_t first,
                          size_t end)
{
    for (size_t i = first; i < end; i++) {
        struct step_row *row = buffer_grow(&rank->steps, sizeof(*row));

        if (!row || !copy_row(rank, row, from, rank_steps_at(from, i), true))
            return false;
    }
    return true;
}

static bool copy_raised(struct raised *to, const struct raised *from, bool with_texts)
{
    raised_free(to);
    *to = *from;
    to->message = to->stack = NULL;
    return !with_texts ||
           (text_replace(&to->message, from->message) && text_replace(&to->stack, from->stack));
}

bool rank_steps_copy_exceptions(struct rank_steps *rank, const struct rank_steps *from,
                                bool with_texts)
{
    return copy_raised(&rank->exception, &from->exception, with_texts) &&
           copy_raised(&rank->worker_exception, &from->worker_exception, with_texts);
}

bool rank_steps_copy_final_state(struct rank_steps *rank, const struct rank_steps *from,
                                 bool with_texts)
{
    TABLE_EACH(contributor, original, &from->threads) {
        struct contributor *thread = original->is_own ? copy_contributor(rank, original) : NULL;

        if (thread) {
            thread->wait = original->wait;
            thread->has_open_range = original->has_open_range;
        }
    }
    if (!rank_steps_copy_communicators(rank, from))
        return false;
    rank->tid = from->tid;
    rank->lost = from->lost;
    rank->lacks_scheduler = from->lacks_scheduler;
    rank->lacks_memory = from->lacks_memory;
    rank->last_ns = from->last_ns;
    rank->has_open_step = from->has_open_step;
    rank->began_ns = from->began_ns;
    rank->progressed_ns = from->progressed_ns;
    rank->counted_ns = from->counted_ns;
    rank->wait_share = from->wait_share;
    rank->loaded_ns = from->loaded_ns;
    rank->unwatched_ns = from->unwatched_ns;
    rank->saved_ns = MAX(rank->saved_ns, from->saved_ns);
    rank->running_kernel = from->running_kernel;
    rank->exit = from->exit;
    rank->worker_exit = from->worker_exit;
    memcpy(rank->worker_comm, from->worker_comm, sizeof(rank->worker_comm));
    rank->bad_loss = from->bad_loss;
    return rank_steps_copy_exceptions(rank, from, with_texts) &&
           copy_row(rank, &rank->tail, from, &from->tail, with_texts);
}
