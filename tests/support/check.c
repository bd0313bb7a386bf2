/* Lists of records, and comparing them. */
#include "tests/support/check.h"

static const char *keep_text(struct arena *arena, const char *text)
{
    return memcpy(arena_alloc(arena, strlen(text) + 1), text, strlen(text) + 1);
}

void records_add(void *context, const activity_t *activity)
{
    const struct kind *kind = &activity_kinds[activity->kind];
    struct records *records = context;
    struct rankscope_holder *holders;
    activity_t copy = *activity;

    records->arena.limit = SIZE_MAX / 2;
    for (size_t i = 0; i < kind->field_count; i++)
        if (kind->fields[i].type == FIELD_TEXT)
            field_set_text(&copy, &kind->fields[i],
                           keep_text(&records->arena, field_text(activity, &kind->fields[i])));
    copy.holders = holders =
        arena_alloc(&records->arena, activity->holder_count * sizeof(*holders));
    for (size_t i = 0; i < activity->holder_count; i++) {
        holders[i] = activity->holders[i];
        holders[i].comm = keep_text(&records->arena, activity->holders[i].comm);
    }
    if (activity->rank_count) {
        size_t size = activity->rank_count * sizeof(uint32_t);

        copy.ranks = memcpy(arena_alloc(&records->arena, size), activity->ranks, size);
    }
    assert_true(buffer_append(&records->list, &copy, sizeof(copy)));
}

int records_visit(void *records, const struct rankscope_trainer *trainer,
                  const activity_t *activity)
{
    records_add(records, activity);
    return 0;
}

void records_free(struct records *records)
{
    buffer_free(&records->list);
    arena_release(&records->arena);
}

size_t records_count(const struct records *records, uint32_t kind)
{
    const activity_t *list = records->list.data;
    size_t count = 0;

    for (size_t i = 0; i < BUFFER_COUNT(&records->list, activity_t); i++)
        count += !kind || list[i].kind == kind;
    return count;
}

const activity_t *records_at(const struct records *records, uint32_t kind, size_t index)
{
    const activity_t *list = records->list.data;

    for (size_t i = kind ? 0 : index; i < BUFFER_COUNT(&records->list, activity_t); i++)
        if (!kind || (list[i].kind == kind && !index--))
            return &list[i];
    fail_msg("there are too few records of the kind %s", kind_name(kind));
    abort();
}

uint64_t records_lost(const struct records *records)
{
    uint64_t lost = 0;

    for (size_t i = 0; i < BUFFER_COUNT(&records->list, activity_t); i++)
        lost += records_at(records, 0, i)->lost;
    return lost;
}

void assert_same_record(const activity_t *a, const activity_t *b)
{
    const struct kind *kind = &activity_kinds[a->kind];

    assert_int_equal(a->kind, b->kind);
    assert_int_equal(a->start_ns, b->start_ns);
    assert_int_equal(a->end_ns, b->end_ns);
    assert_int_equal(a->unfinished, b->unfinished);
    assert_int_equal(a->unix_time, b->unix_time);
    for (const struct field *field = kind->fields; field < kind->fields + kind->field_count;
         field++) {
        if (field->type == FIELD_TEXT)
            assert_string_equal(field_text(a, field), field_text(b, field));
        else if (!field_is_list(field))
            assert_int_equal(field_number(a, field), field_number(b, field));
    }
    assert_int_equal(a->has_peer, b->has_peer);
    assert_int_equal(a->rank_count, b->rank_count);
    if (a->rank_count)
        assert_memory_equal(a->ranks, b->ranks, a->rank_count * sizeof(uint32_t));
    assert_int_equal(a->holder_count, b->holder_count);
    for (size_t i = 0; i < MIN(a->holder_count, b->holder_count); i++) {
        assert_int_equal(a->holders[i].pid, b->holders[i].pid);
        assert_int_equal(a->holders[i].held_ns, b->holders[i].held_ns);
        assert_string_equal(a->holders[i].comm, b->holders[i].comm);
    }
}

void assert_same_records(const struct records *a, const struct records *b)
{
    assert_int_equal(a->list.size, b->list.size);
    for (size_t i = 0; i < BUFFER_COUNT(&a->list, activity_t); i++)
        assert_same_record(records_at(a, 0, i), records_at(b, 0, i));
}

uint64_t next_random(uint64_t *seed)
{
    *seed = *seed * UINT64_C(6364136223846793005) + 1;
    return *seed ^ *seed >> 31;
}

static const char *random_text(uint64_t *seed)
{
    static const char *const texts[] = {"", "a", "forward", "前向 \"x\"\n",
                                        "aclnnMatmul_MatMulCommon_MatMulV2"};

    return texts[next_random(seed) % COUNT_OF(texts)];
}

activity_t random_record(uint64_t *seed)
{
    static struct rankscope_holder holders[3];
    static uint32_t ranks[7];
    activity_t activity = {.kind = 1 + next_random(seed) % (KIND_COUNT - 1), .unix_time = true};
    const struct kind *kind = &activity_kinds[activity.kind];

    activity.unfinished = next_random(seed) % 2;
    activity.start_ns = INT64_C(1700000000000000000) + (int64_t)(next_random(seed) >> 20);
    activity.end_ns = activity.start_ns + (int64_t)(next_random(seed) >> 30);
    for (const struct field *field = kind->fields; field < kind->fields + kind->field_count;
         field++) {
        uint64_t value = next_random(seed);

        value >>= next_random(seed) % 64;
        if (field->type == FIELD_TEXT) {
            field_set_text(&activity, field, random_text(seed));
        } else if (field->type == FIELD_TIME) {
            field_set_number(&activity, field,
                             value % 4 ? (uint64_t)activity.start_ns + value % 4 - 2 : 0);
        } else if (field->type == FIELD_HOLDERS) {
            activity.holders = holders;
            activity.holder_count = value % 4;
            for (size_t i = 0; i < activity.holder_count; i++)
                holders[i] =
                    (struct rankscope_holder){random_text(seed), value + i, (uint32_t)value};
        } else if (field->type == FIELD_RANKS) {
            activity.ranks = ranks;
            activity.rank_count = value % (COUNT_OF(ranks) + 1);
            for (uint32_t i = 0; i < activity.rank_count; i++)
                ranks[i] = (uint32_t)(next_random(seed) % 4 ? value * i : next_random(seed));
        } else if (field->type == FIELD_PEER) {
            activity_set_peer_code(&activity, value % 2 ? value % 3 : (uint32_t)value);
        } else {
            field_set_number(&activity, field, field->type == FIELD_ENUM ? value % 2 : value);
        }
    }
    return activity;
}
