/* Makes, frees and copies accounts, for those who keep rows longer than the records behind them. */
#include "plugin/verdict/steps/rank_steps.h"
#include "proto/util/text.h"

#include <ctype.h>

#define MAX_THREADS 65536
#define MAX_RANGES 1024
#define MAX_CHANNELS 8192

struct account *account_new(const struct rankscope_trainer *trainer)
{
    struct account *account = calloc(1, sizeof(*account));

    if (!account)
        return NULL;
    account->tid = trainer->pid;
    account->trainer = *trainer;
    account->trainer.host = strdup(trainer->host);
    account->trainer.job = strdup(trainer->job);
    if (account->trainer.host && account->trainer.job)
        return account;
    account_free(account);
    return NULL;
}

void account_free(struct account *account)
{
    if (!account)
        return;
    TABLE_EACH(actor, thread, &account->threads) {
        free(thread->python_stack);
        free(thread->python_name);
        free(thread->native_stack);
    }
    table_clear(&account->threads);
    table_clear(&account->ranges);
    table_clear(&account->channels);
    buffer_free(&account->steps);
    buffer_free(&account->leads);
    free((char *)account->trainer.host);
    free((char *)account->trainer.job);
    free(account);
}

struct actor *account_get_thread(struct account *account, uint32_t pid, uint32_t tid,
                                 const char *comm)
{
    struct actor *thread =
        table_get(&account->threads, &tid, sizeof(tid), sizeof(*thread), MAX_THREADS);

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

struct actor *account_get_range(struct account *account, const char *domain, const char *name)
{
    char key[512];
    size_t domain_size = copy_without_digits(key, sizeof(key) / 4, domain);
    size_t size =
        domain_size + copy_without_digits(key + domain_size, sizeof(key) - domain_size, name);
    struct actor *range = table_get(&account->ranges, key, size, sizeof(*range), MAX_RANGES);

    if (range) {
        range->domain = table_key(range);
        range->name = range->domain + domain_size;
    }
    return range;
}

struct channel *account_get_channel(struct account *account, const char *name)
{
    return table_get(&account->channels, name, strlen(name), sizeof(struct channel), MAX_CHANNELS);
}

static struct actor *copy_actor(struct account *account, const struct actor *from)
{
    struct actor *actor = from->name
                              ? account_get_range(account, from->domain, from->name)
                              : account_get_thread(account, from->pid, from->tid, from->comm);

    if (actor) {
        actor->is_own |= from->is_own;
        actor->cpu = from->cpu;
    }
    return actor;
}

bool account_add_lead(struct account *account, struct step_row *row, const struct lead *lead)
{
    struct lead copy = *lead;

    copy.actor = copy_actor(account, lead->actor);
    if (!row->lead_count)
        row->first_lead = (uint32_t)BUFFER_COUNT(&account->leads, struct lead);
    if (!copy.actor)
        return true;
    if (!buffer_append(&account->leads, &copy, sizeof(copy)))
        return false;
    row->lead_count++;
    return true;
}

static bool copy_row(struct account *account, struct step_row *row, const struct account *from,
                     const struct step_row *original)
{
    bool fits = true;

    *row = *original;
    row->lead_count = 0;
    EACH_LEAD(lead, from, original)
        fits &= account_add_lead(account, row, lead);
    return fits;
}

bool account_copy_steps(struct account *account, const struct account *from, size_t first,
                        size_t end)
{
    for (size_t i = first; i < end; i++) {
        struct step_row *row = buffer_grow(&account->steps, sizeof(*row));

        if (!row || !copy_row(account, row, from, account_step(from, i)))
            return false;
    }
    return true;
}

void account_set_channel(struct account *account, const char *name, const struct channel *original,
                         bool is_last)
{
    struct channel *channel = account_get_channel(account, name);

    if (!channel)
        return;
    memcpy(&channel->entry + 1, &original->entry + 1, sizeof(*channel) - sizeof(struct entry));
    if (is_last)
        account->last_channel = channel;
}

void account_copy_channels(struct account *account, const struct account *from)
{
    TABLE_EACH(channel, channel, &from->channels)
        account_set_channel(account, table_key(channel), channel, channel == from->last_channel);
}

bool account_copy_ending(struct account *account, const struct account *from)
{
    TABLE_EACH(actor, original, &from->threads) {
        struct actor *thread = original->is_own ? copy_actor(account, original) : NULL;

        if (thread) {
            thread->wait = original->wait;
            thread->has_open_range = original->has_open_range;
        }
    }
    account_copy_channels(account, from);
    account->tid = from->tid;
    account->lost = from->lost;
    account->lacks_scheduler = from->lacks_scheduler;
    account->lacks_memory = from->lacks_memory;
    account->last_ns = from->last_ns;
    account->has_open_step = from->has_open_step;
    account->began_ns = from->began_ns;
    account->progressed_ns = from->progressed_ns;
    account->counted_ns = from->counted_ns;
    account->unwatched_ns = from->unwatched_ns;
    account->saved_ns = MAX(account->saved_ns, from->saved_ns);
    account->running_kernel = from->running_kernel;
    account->exit = from->exit;
    account->worker_exit = from->worker_exit;
    memcpy(account->worker_comm, from->worker_comm, sizeof(account->worker_comm));
    return copy_row(account, &account->tail, from, &from->tail);
}
