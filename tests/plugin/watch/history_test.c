/* How a round's accounts are joined with those of the round before. */
#include "plugin/watch/history.h"
#include "tests/support/check.h"

#define START_NS (1000 * SECOND_NS)

/* It has polled in one step for so long, of which the last minute was read. */
static void add_poller(struct verdict *verdict, int64_t seconds)
{
    const int64_t wall_ns = seconds * SECOND_NS, seen_ns = 60 * SECOND_NS;
    struct rank_steps *rank_steps = rank_steps_new(&(struct rankscope_trainer){
        .host = "n1", .job = "j", .scheduler_since_ns = START_NS + wall_ns - seen_ns});

    assert_non_null(rank_steps);
    rank_steps->has_open_step = true;
    rank_steps->first_ns = rank_steps->began_ns = START_NS;
    rank_steps->last_ns = START_NS + wall_ns;
    rank_steps->tail = (struct step_row){
        .number = 5,
        .start_ns = START_NS,
        .wall_ns = wall_ns,
        .parts = {[PART_SLEEP] = seen_ns, [PART_UNKNOWN] = wall_ns - seen_ns},
        .shares = {[SHARE_SLEEP] = (float)seen_ns, [SHARE_UNSEEN] = (float)(wall_ns - seen_ns)},
    };
    assert_true(buffer_append(&verdict->rank_list, &rank_steps, sizeof(void *)));
}

static void a_hang_keeps_its_cause_when_its_start_is_no_longer_read(void **state)
{
    struct verdict earlier = {0};
    error_text error;

    for (int64_t seconds = 60; seconds <= 300; seconds += 30) {
        const struct trainer_key key = {0};
        struct verdict verdict = {0};
        struct table due = {0};

        assert_non_null(table_add(&due, &key, sizeof(key), sizeof(struct due_trainer)));
        add_poller(&verdict, seconds);
        assert_int_equal(history_join(&verdict, &earlier, &due, INT64_MAX, 0, &error), 0);
        assert_int_equal(verdict.outcome, OUTCOME_HUNG);
        assert_int_equal(((struct finding *)verdict.findings.data)->cause, CAUSE_BLOCKED);
        table_clear(&due);
        verdict_free(&earlier);
        earlier = verdict;
    }
    verdict_free(&earlier);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_hang_keeps_its_cause_when_its_start_is_no_longer_read),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
