/* Copies a rank's steps whole, and joins two sets of one trainer's steps. */
#include "plugin/verdict/steps/rank_steps.h"

static void *find_same(const struct table *table, const void *element)
{
    return table_find(table, table_key(element), ((const struct entry *)element)->hh.keylen);
}

static bool copy_stacks(struct contributor *to, const struct contributor *from)
{
    if (from->python_stack) {
        to->sampled_ns = from->sampled_ns;
        to->stack_since_ns = from->stack_since_ns;
        memcpy(to->wait_kind, from->wait_kind, sizeof(to->wait_kind));
    }
    return text_replace(&to->wait_name, from->wait_name) && text_replace(&to->mount, from->mount) &&
           text_replace(&to->native_stack, from->native_stack) &&
           text_replace(&to->python_stack, from->python_stack) &&
           text_replace(&to->python_name, from->python_name);
}

static bool copy_contributors(struct table *to, const struct table *from)
{
    TABLE_EACH(contributor, original, from) {
        struct contributor *who =
            table_add(to, table_key(original), original->entry.hh.keylen, sizeof(*who));

        if (!who)
            return false;
        const struct entry entry = who->entry;
        *who = *original;
        who->entry = entry;
        who->native_stack = who->python_stack = who->python_name = NULL;
        who->wait_name = who->mount = NULL;
        /* What a verdict has noted here was of the original's job. */
        who->job_rank = NULL;
        who->steps_seen = who->votes = who->usual_count = 0;
        if (original->name) {
            who->domain = table_key(who);
            who->name = who->domain + (original->name - original->domain);
        }
        if (original->site)
            who->site = (const char *)table_key(who) + sizeof(who->wait_kind);
        if (!copy_stacks(who, original))
            return false;
    }
    return true;
}

static const struct table *table_of(const struct rank_steps *rank, const struct contributor *who)
{
    if (who->site)
        return &rank->sites;
    return who->name ? &rank->ranges : &rank->threads;
}

static bool copy_members(struct rank_steps *rank, const struct rank_steps *from)
{
    if (!copy_contributors(&rank->threads, &from->threads) ||
        !copy_contributors(&rank->ranges, &from->ranges) ||
        !copy_contributors(&rank->sites, &from->sites) ||
        !rank_steps_copy_exceptions(rank, from, true) ||
        !buffer_append(&rank->facts, from->facts.data, from->facts.size) ||
        !rank_steps_copy_communicators(rank, from))
        return false;
    if (table_count(&rank->communicators) != table_count(&from->communicators))
        return false;
    if (!buffer_append(&rank->steps, from->steps.data, from->steps.size) ||
        !buffer_append(&rank->contributions, from->contributions.data, from->contributions.size) ||
        !buffer_append(&rank->segments, from->segments.data, from->segments.size))
        return false;
    BUFFER_EACH(struct contribution, item, &rank->contributions)
        item->contributor = find_same(table_of(rank, item->contributor), item->contributor);
    BUFFER_EACH(struct segment, segment, &rank->segments)
        segment->communicator = find_same(&rank->communicators, segment->communicator);
    return true;
}

struct rank_steps *rank_steps_copy(const struct rank_steps *from,
                                   const struct rankscope_trainer *trainer)
{
    struct rank_steps *rank = rank_steps_new(trainer);

    if (!rank)
        return NULL;
    const struct rankscope_trainer own = rank->trainer;
    *rank = *from;
    rank->trainer = own;
    rank->steps = rank->contributions = rank->segments = rank->facts = (struct buffer){0};
    rank->threads = rank->ranges = rank->sites = rank->communicators = (struct table){0};
    rank->exception = rank->worker_exception = (struct raised){0};
    rank->last_communicator = NULL;
    if (copy_members(rank, from))
        return rank;
    rank_steps_free(rank);
    return NULL;
}

size_t rank_steps_count_ended(const struct rank_steps *rank, int64_t by_ns)
{
    size_t count = rank_steps_count(rank);

    while (count &&
           rank_steps_at(rank, count - 1)->start_ns + rank_steps_at(rank, count - 1)->wall_ns >
               by_ns)
        count--;
    return count;
}

static bool take_final_state(struct rank_steps *rank, const struct rank_steps *later)
{
    TABLE_EACH(contributor, original, &later->ranges) {
        struct contributor *range = rank_steps_get_range(rank, original->domain, original->name);

        if (range)
            range->last_ns = MAX(range->last_ns, original->last_ns);
    }
    if (!rank_steps_copy_final_state(rank, later, true))
        return false;
    TABLE_EACH(contributor, original, &later->threads) {
        struct contributor *thread = rank_steps_thread(rank, original->tid);

        if (thread && !copy_stacks(thread, original))
            return false;
    }
    return true;
}

bool rank_steps_join(struct rank_steps *rank, const struct rank_steps *later)
{
    const struct step_row *last = BUFFER_LAST(&rank->steps, const struct step_row);
    size_t first = 0, count = rank_steps_count(later);

    while (last && first < count && rank_steps_at(later, first)->start_ns <= last->start_ns)
        first++;
    if (!last)
        rank->saw_start = later->saw_start;
    if (!rank->first_ns)
        rank->first_ns = later->first_ns;
    rank->since_ns = rank->last_ns ? MIN(rank->since_ns, later->since_ns) : later->since_ns;
    rank->last_ns = MAX(rank->last_ns, later->last_ns);
    rank->lacks_final_state = later->lacks_final_state;
    rank->sample_count = MAX(rank->sample_count, later->sample_count);
    rank->torn_count = MAX(rank->torn_count, later->torn_count);
    for (struct fact fact = {0}; rank_steps_next_fact(later, &fact);)
        if (!rank_steps_set_fact(rank, fact.name, fact.text))
            return false;
    if (!rank_steps_copy_rows(rank, later, first, count))
        return false;
    if (!later->lacks_final_state)
        return take_final_state(rank, later);
    rank->tail = (struct step_row){0};
    rank->has_open_step = false;
    return true;
}
