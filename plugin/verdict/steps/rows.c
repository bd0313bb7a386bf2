/* Makes, frees and copies a rank's steps, for callers that keep rows longer than the records. */
#include "plugin/verdict/steps/rank_steps.h"
#include "proto/util/text.h"

#include <ctype.h>

#define MAX_THREADS 65536
#define MAX_RANGES 1024
#define MAX_COMMUNICATORS 8192

struct rank_steps *rank_steps_new(const struct rankscope_trainer *trainer)
{
    struct rank_steps *rank_steps = calloc(1, sizeof(*rank_steps));

    if (!rank_steps)
        return NULL;
    rank_steps->tid = trainer->pid;
    rank_steps->trainer = *trainer;
    rank_steps->trainer.host = strdup(trainer->host);
    rank_steps->trainer.job = strdup(trainer->job);
    if (rank_steps->trainer.host && rank_steps->trainer.job)
        return rank_steps;
    rank_steps_free(rank_steps);
    return NULL;
}

void rank_steps_free(struct rank_steps *rank_steps)
{
    if (!rank_steps)
        return;
    TABLE_EACH(contributor, thread, &rank_steps->threads) {
        free(thread->python_stack);
        free(thread->python_name);
        free(thread->native_stack);
    }
    table_clear(&rank_steps->threads);
    table_clear(&rank_steps->ranges);
    table_clear(&rank_steps->communicators);
    buffer_free(&rank_steps->steps);
    buffer_free(&rank_steps->contributions);
    free((char *)rank_steps->trainer.host);
    free((char *)rank_steps->trainer.job);
    free(rank_steps);
}

struct contributor *rank_steps_get_thread(struct rank_steps *rank_steps, uint32_t pid, uint32_t tid,
                                          const char *comm)
{
    struct contributor *thread =
        table_get(&rank_steps->threads, &tid, sizeof(tid), sizeof(*thread), MAX_THREADS);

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

struct contributor *rank_steps_get_range(struct rank_steps *rank_steps, const char *domain,
                                         const char *name)
{
    char key[512];
    size_t domain_size = copy_without_digits(key, sizeof(key) / 4, domain);
    size_t size =
        domain_size + copy_without_digits(key + domain_size, sizeof(key) - domain_size, name);
    struct contributor *range =
        table_get(&rank_steps->ranges, key, size, sizeof(*range), MAX_RANGES);

    if (range) {
        range->domain = table_key(range);
        range->name = range->domain + domain_size;
    }
    return range;
}

struct communicator *rank_steps_get_communicator(struct rank_steps *rank_steps, const char *name)
{
    return table_get(&rank_steps->communicators, name, strlen(name), sizeof(struct communicator),
                     MAX_COMMUNICATORS);
}

static struct contributor *copy_contributor(struct rank_steps *rank_steps,
                                            const struct contributor *from)
{
    struct contributor *contributor =
        from->name ? rank_steps_get_range(rank_steps, from->domain, from->name)
                   : rank_steps_get_thread(rank_steps, from->pid, from->tid, from->comm);

    if (contributor) {
        contributor->is_own |= from->is_own;
        contributor->cpu = from->cpu;
    }
    return contributor;
}

bool rank_steps_add_contribution(struct rank_steps *rank_steps, struct step_row *row,
                                 const struct contribution *contribution)
{
    struct contribution copy = *contribution;

    copy.contributor = copy_contributor(rank_steps, contribution->contributor);
    if (!row->contribution_count)
        row->first_contribution =
            (uint32_t)BUFFER_COUNT(&rank_steps->contributions, struct contribution);
    if (!copy.contributor)
        return true;
    if (!buffer_append(&rank_steps->contributions, &copy, sizeof(copy)))
        return false;
    row->contribution_count++;
    return true;
}

static bool copy_row(struct rank_steps *rank_steps, struct step_row *row,
                     const struct rank_steps *from, const struct step_row *original)
{
    bool ok = true;

    *row = *original;
    row->contribution_count = 0;
    EACH_CONTRIBUTION(contribution, from, original)
        ok &= rank_steps_add_contribution(rank_steps, row, contribution);
    return ok;
}

bool rank_steps_copy_rows(struct rank_steps *rank_steps, const struct rank_steps *from,
                          size_t first, size_t end)
{
    for (size_t i = first; i < end; i++) {
        struct step_row *row = buffer_grow(&rank_steps->steps, sizeof(*row));

        if (!row || !copy_row(rank_steps, row, from, rank_steps_at(from, i)))
            return false;
    }
    return true;
}

void rank_steps_set_communicator(struct rank_steps *rank_steps, const char *name,
                                 const struct communicator *original, bool is_last)
{
    struct communicator *communicator = rank_steps_get_communicator(rank_steps, name);

    if (!communicator)
        return;
    memcpy(&communicator->entry + 1, &original->entry + 1,
           sizeof(*communicator) - sizeof(struct entry));
    if (is_last)
        rank_steps->last_communicator = communicator;
}

void rank_steps_copy_communicators(struct rank_steps *rank_steps, const struct rank_steps *from)
{
    TABLE_EACH(communicator, communicator, &from->communicators)
        rank_steps_set_communicator(rank_steps, table_key(communicator), communicator,
                                    communicator == from->last_communicator);
}

bool rank_steps_copy_final_state(struct rank_steps *rank_steps, const struct rank_steps *from)
{
    TABLE_EACH(contributor, original, &from->threads) {
        struct contributor *thread =
            original->is_own ? copy_contributor(rank_steps, original) : NULL;

        if (thread) {
            thread->wait = original->wait;
            thread->has_open_range = original->has_open_range;
        }
    }
    rank_steps_copy_communicators(rank_steps, from);
    rank_steps->tid = from->tid;
    rank_steps->lost = from->lost;
    rank_steps->lacks_scheduler = from->lacks_scheduler;
    rank_steps->lacks_memory = from->lacks_memory;
    rank_steps->last_ns = from->last_ns;
    rank_steps->has_open_step = from->has_open_step;
    rank_steps->began_ns = from->began_ns;
    rank_steps->progressed_ns = from->progressed_ns;
    rank_steps->counted_ns = from->counted_ns;
    rank_steps->unwatched_ns = from->unwatched_ns;
    rank_steps->saved_ns = MAX(rank_steps->saved_ns, from->saved_ns);
    rank_steps->running_kernel = from->running_kernel;
    rank_steps->exit = from->exit;
    rank_steps->worker_exit = from->worker_exit;
    memcpy(rank_steps->worker_comm, from->worker_comm, sizeof(rank_steps->worker_comm));
    return copy_row(rank_steps, &rank_steps->tail, from, &from->tail);
}
