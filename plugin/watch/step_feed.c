/* Merges a trainer's waiting records with its open spans, and gives them to the builder. */
#include "plugin/watch/step_feed.h"

void step_feed_mark(struct step_feed *feed)
{
    feed->has_mark = true;
    feed->is_sorted = false;
    feed->marked_count = record_queue_count(&feed->queue);
    feed->open.keys.size = feed->open.bytes.size = 0;
}

void step_feed_forget_mark(struct step_feed *feed)
{
    feed->has_mark = false;
    record_queue_free(&feed->open);
    if (!record_queue_count(&feed->queue))
        record_queue_free(&feed->queue);
}

void step_feed_begin_round(struct step_feed *feed, int64_t horizon_ns)
{
    feed->horizon_ns = horizon_ns;
}

static bool prepare(struct step_feed *feed, const struct rankscope_trainer *trainer)
{
    if (!feed->builder)
        feed->builder = rank_steps_builder_new(trainer, NULL);
    if (!feed->is_sorted)
        feed->is_sorted = record_queue_sort(&feed->queue, feed->marked_count) &&
                          record_queue_sort(&feed->open, record_queue_count(&feed->open));
    return feed->builder && feed->is_sorted;
}

/* Takes the earliest marked record or open span that starts before `until_ns`, if there is one. */
static bool take_next(struct step_feed *feed, int64_t until_ns, activity_t *record,
                      struct rankscope_holder holders[MAX_HOLDERS], bool *is_open)
{
    const struct record_key *key = NULL;

    if (feed->next < feed->marked_count)
        key = (const struct record_key *)feed->queue.keys.data + feed->next;
    *is_open = false;
    if (feed->next_open < record_queue_count(&feed->open)) {
        const struct record_key *open =
            (const struct record_key *)feed->open.keys.data + feed->next_open;

        *is_open = !key || record_key_order(open, key) < 0;
        key = *is_open ? open : key;
    }
    if (!key || key->head.start_ns >= until_ns)
        return false;
    record_queue_get(*is_open ? &feed->open : &feed->queue, key, record, holders);
    ++*(*is_open ? &feed->next_open : &feed->next);
    return true;
}

static int end_round(struct step_feed *feed)
{
    int result = live_builder_reach(feed->builder, feed->horizon_ns);

    record_queue_drop_front(&feed->queue, feed->next);
    feed->marked_count -= feed->next;
    feed->next = feed->next_open = 0;
    feed->horizon_ns = 0;
    feed->is_sorted = false;
    retention_apply(&feed->retention, feed->builder);
    return result;
}

int step_feed_work(struct step_feed *feed, const struct rankscope_trainer *trainer, size_t *budget)
{
    struct rankscope_holder holders[MAX_HOLDERS];
    int result = prepare(feed, trainer) ? 0 : -ENOMEM;
    activity_t record;
    bool is_open;

    for (; !result && *budget; --*budget) {
        if (!take_next(feed, feed->horizon_ns, &record, holders, &is_open))
            return end_round(feed);
        result = is_open ? live_builder_add_open(feed->builder, trainer, &record, feed->horizon_ns)
                         : live_builder_add(feed->builder, trainer, &record);
    }
    return result;
}

struct rank_steps *step_feed_take(struct step_feed *feed, const struct rankscope_trainer *trainer)
{
    struct rank_steps_builder *copy =
        prepare(feed, trainer) ? live_builder_copy(feed->builder, trainer) : NULL;
    struct rankscope_holder holders[MAX_HOLDERS];
    int result = copy ? 0 : -ENOMEM;
    activity_t record;
    bool is_open;

    while (!result && take_next(feed, INT64_MAX, &record, holders, &is_open))
        result = live_builder_add(copy, trainer, &record);
    feed->next = feed->next_open = 0;

    struct rank_steps *rank = result ? NULL : rank_steps_builder_finish(copy);
    rank_steps_builder_free(copy);
    return rank;
}

void step_feed_free(struct step_feed *feed)
{
    rank_steps_builder_free(feed->builder);
    record_queue_free(&feed->queue);
    record_queue_free(&feed->open);
    *feed = (struct step_feed){0};
}
