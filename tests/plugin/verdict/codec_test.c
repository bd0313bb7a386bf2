/* A rank's steps as a RankSteps message. */
#include "plugin/verdict/steps/codec.h"
#include "steps.pb-c.h"
#include "tests/support/rank_records.h"

#define STEPS 20

static int make_rank(void **state)
{
    struct records records = {0};

    rank_records_make(&records, 1, STEPS, SECOND_NS, 60 * SECOND_NS);
    *state = rank_records_build(&records);
    records_free(&records);
    return !communicators_add_group(*state, "world", (const uint32_t[]){0, 1, 300, 3}, 4, "data");
}

static int free_rank(void **state)
{
    rank_steps_free(*state);
    return 0;
}

static struct rank_steps *through_message(const struct rank_steps *rank, size_t first, size_t end,
                                          bool with_final_state)
{
    struct buffer bytes = {0};
    struct rank_steps *decoded;

    assert_true(rank_steps_encode(rank, first, end, with_final_state, &bytes));
    assert_int_equal(rank_steps_decode(&decoded, bytes.data, bytes.size), 0);
    buffer_free(&bytes);
    return decoded;
}

static void rows_and_final_state_come_back_as_they_were(void **state)
{
    struct rank_steps *decoded = through_message(*state, 0, STEPS, true);

    assert_same_steps(*state, decoded);
    assert_string_equal(decoded->trainer.job, "demo");
    assert_int_equal(decoded->last_communicator->member_count, 4);
    assert_int_equal(decoded->last_communicator->members[2], 300);
    rank_steps_free(decoded);
}

static void messages_that_overlap_join_into_the_whole(void **state)
{
    struct rank_steps *early = through_message(*state, 0, 12, false);
    struct rank_steps *late = through_message(*state, 8, STEPS, true);

    assert_true(early->lacks_final_state);
    assert_true(rank_steps_join(early, late));
    assert_same_steps(*state, early);
    rank_steps_free(early);
    rank_steps_free(late);
}

static Rankscope__V1__RankSteps *unpack(const struct rank_steps *rank, struct arena *arena)
{
    struct buffer bytes = {0};

    arena_init(arena, 16 * MIB);
    assert_true(rank_steps_encode(rank, 0, STEPS, true, &bytes));
    Rankscope__V1__RankSteps *message =
        arena_unpack(arena, &rankscope__v1__rank_steps__descriptor, bytes.data, bytes.size);
    assert_non_null(message);
    buffer_free(&bytes);
    return message;
}

static int repack(const Rankscope__V1__RankSteps *message, struct arena *arena,
                  struct rank_steps **decoded)
{
    uint8_t *bytes = arena_alloc(arena, rankscope__v1__rank_steps__get_packed_size(message));

    return rank_steps_decode(decoded, bytes, rankscope__v1__rank_steps__pack(message, bytes));
}

static void protobuf_c_reads_the_message_and_writes_one_that_is_read(void **state)
{
    const struct rank_steps *rank = *state;
    struct rank_steps *decoded;
    struct arena arena;
    const Rankscope__V1__RankSteps *message = unpack(rank, &arena);

    assert_int_equal(message->trainer->rank, 3);
    assert_int_equal(message->rows[5]->wall_ns, rank_steps_at(rank, 5)->wall_ns);
    assert_int_equal(message->final_state->began_unix_ns, rank->began_ns);
    assert_true(message->communicators[0]->current->is_open);
    assert_int_equal(repack(message, &arena, &decoded), 0);
    assert_same_steps(rank, decoded);
    rank_steps_free(decoded);
    arena_release(&arena);
}

static void categories_go_by_name_and_an_unknown_one_is_unseen(void **state)
{
    const struct step_row *row = rank_steps_at(*state, 0);
    struct rank_steps *decoded;
    struct arena arena;
    Rankscope__V1__RankSteps *message = unpack(*state, &arena);

    message->categories[SHARE_WORK] = "gc";
    message->categories[SHARE_DATA] = "of a later version";
    assert_int_equal(repack(message, &arena, &decoded), 0);
    assert_true(row->shares[SHARE_WORK] > 0 && row->shares[SHARE_DATA] > 0);
    assert_float_equal(rank_steps_at(decoded, 0)->shares[SHARE_GC], row->shares[SHARE_WORK], 1);
    assert_float_equal(rank_steps_at(decoded, 0)->shares[SHARE_UNSEEN], row->shares[SHARE_DATA], 1);
    rank_steps_free(decoded);
    arena_release(&arena);
}

#define ASSERT_REFUSED(change, code)                                                               \
    do {                                                                                           \
        Rankscope__V1__RankSteps *message = unpack(*state, &arena);                                \
                                                                                                   \
        message->change;                                                                           \
        assert_int_equal(repack(message, &arena, &decoded), code);                                 \
        assert_null(decoded);                                                                      \
        arena_release(&arena);                                                                     \
    } while (0)

static void values_that_cannot_be_are_refused(void **state)
{
    struct rank_steps *decoded;
    struct arena arena;

    ASSERT_REFUSED(version = 2, -ENOTSUP);
    ASSERT_REFUSED(version = 0, -EBADMSG);
    ASSERT_REFUSED(n_parts = 1, -EBADMSG);
    ASSERT_REFUSED(rows[1]->wall_ns = -1, -EBADMSG);
    ASSERT_REFUSED(rows[1]->wall_ns = 1, -EBADMSG);
    ASSERT_REFUSED(rows[1]->start_unix_ns = 1, -EBADMSG);
    ASSERT_REFUSED(rows[1]->contributions[0]->contributor = 99, -EBADMSG);
    ASSERT_REFUSED(rows[1]->segments[0]->communicator = 99, -EBADMSG);
    ASSERT_REFUSED(rows[1]->segments[0]->place = 8, -EBADMSG);
    ASSERT_REFUSED(rows[1]->segments[0]->end_share = 2, -EBADMSG);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_and_final_state_come_back_as_they_were),
        cmocka_unit_test(messages_that_overlap_join_into_the_whole),
        cmocka_unit_test(protobuf_c_reads_the_message_and_writes_one_that_is_read),
        cmocka_unit_test(categories_go_by_name_and_an_unknown_one_is_unseen),
        cmocka_unit_test(values_that_cannot_be_are_refused),
    };

    return cmocka_run_group_tests(tests, make_rank, free_rank);
}
