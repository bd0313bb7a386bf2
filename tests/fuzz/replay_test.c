/* Each fuzz target runs its seeds, whole and damaged; and the faults that were found stay fixed. */
#include "plugin/clickhouse/window.h"
#include "plugin/verdict/output/page.h"
#include "plugin/verdict/output/rank_summary.h"
#include "tests/fuzz/fuzz.h"

#define DAMAGED_COPIES 4

static size_t seed_count;

static void run_and_damage(const struct target *target, struct input seed)
{
    uint64_t random = ++seed_count;
    uint8_t *copy = copy_bytes(seed);

    target->run(seed);
    for (int round = 0; round < DAMAGED_COPIES; round++) {
        copy[next_random(&random) % seed.size] = (uint8_t)next_random(&random);
        target->run((struct input){copy, seed.size});
    }
    target->run((struct input){copy, next_random(&random) % seed.size});
    free(copy);
}

static void seeds_pass(void **target)
{
    seed_count = 0;
    each_seed(*target, run_and_damage);
    assert_int_not_equal(seed_count, 0);
}

/* Random bytes are a script that writes, damages and splits streams of every channel. */
static void any_split_of_any_stream_decodes_the_same(void **state)
{
    uint64_t script[100];

    for (uint64_t round = 1; round <= 200; round++) {
        uint64_t seed = round;

        for (size_t i = 0; i < COUNT_OF(script); i++)
            script[i] = next_random(&seed) & (round % 2 ? UINT64_MAX : 0x0301ffff0301ffff);
        decoders_target.run((struct input){(const uint8_t *)script, sizeof(script)});
    }
}

static void a_server_may_send_more_steps_than_it_was_asked_for(void **state)
{
    const uint64_t count = 2 * MAX_STEPS;
    struct reference reference = {0};
    struct job_summary summary = {0};
    struct summary_rank *rank =
        table_add(&summary.ranks, &reference.rank, sizeof(reference.rank), sizeof(*rank));

    for (int64_t step = (int64_t)count; step; step--)
        buffer_append(&reference.steps,
                      &(struct reference_step){(uint64_t)step, step * MS_NS, MS_NS},
                      sizeof(struct reference_step));
    rank->has_steps = true;
    rank->last_step = count;
    assert_true(window_close(&summary, &reference));
    assert_int_equal(summary.last_step, count);

    /* Nor need their lengths be plausible: this skew is more than a time can hold. */
    BUFFER_EACH(struct reference_step, step, &reference.steps)
        step->wall_ns = MAX_TIME_NS;
    reference.steps.size = sizeof(struct reference_step);
    rank->last_step = 0;
    summary.from_ns = SECOND_NS;
    assert_true(window_close(&summary, &reference));
    assert_int_equal(summary.from_ns, SECOND_NS);
    job_summary_free(&summary);
    buffer_free(&reference.steps);
}

/* Of 46 steps that begin 1 ms apart, those from `first_long` on last 73 years. */
static void judge_ages(struct verdict *verdict, uint64_t first_long, bool last_is_open)
{
    const struct rankscope_trainer trainer = {.host = "h", .job = "job", .pid = 1};
    activity_t step = {.kind = RANKSCOPE_MARKER, .domain = DOMAIN_STEP, .pid = 1, .tid = 1};
    struct chunk_builder *builder = chunk_builder_new();
    struct buffer file = {0};

    for (; step.id < 46; step.id++) {
        step.start_ns = SEED_NS + (int64_t)step.id * MS_NS;
        step.end_ns = step.start_ns + (step.id < first_long ? MS_NS : INT64_C(1) << 61);
        step.unfinished = last_is_open && step.id == 45;
        chunk_builder_add(builder, &step);
    }
    trace_append_version(&file);
    chunk_builder_finish(builder, &trainer, 0, &file);
    trace_append_end(&file, NULL, 0);
    write_file("ages.pb", (struct input){file.data, file.size});
    assert_int_equal(verdict_read(verdict, (const char *[]){"ages.pb"}, 1, 1, NULL, NULL), 0);
    chunk_builder_free(builder);
    buffer_free(&file);
}

static void a_step_that_is_as_long_as_the_others_is_no_hang_at_any_length(void **state)
{
    struct verdict verdict;

    judge_ages(&verdict, 0, true);
    assert_in_range(verdict.outcome, OUTCOME_HEALTHY, OUTCOME_SLOW);
    verdict_free(&verdict);
}

static void steps_that_overlap_for_ages_cost_no_more_than_a_time_can_hold(void **state)
{
    FILE *page = fopen("ages.html", "w");
    struct verdict verdict;

    judge_ages(&verdict, 23, false);
    assert_int_equal(BUFFER_COUNT(&verdict.findings, struct finding), 1);
    assert_int_equal(((struct finding *)verdict.findings.data)->cost_ns, MAX_TIME_NS);
    assert_int_equal(rank_summary_of(&verdict, *(struct judged_job **)verdict.jobs.data,
                                     *(struct rank_steps **)verdict.rank_list.data, 0)
                         .wall_ns,
                     MAX_TIME_NS);
    assert_int_equal(page_write(page, &verdict), 0);
    fclose(page);
    verdict_free(&verdict);
}

int main(void)
{
    const struct CMUnitTest cases[] = {
        cmocka_unit_test(any_split_of_any_stream_decodes_the_same),
        cmocka_unit_test(a_server_may_send_more_steps_than_it_was_asked_for),
        cmocka_unit_test(a_step_that_is_as_long_as_the_others_is_no_hang_at_any_length),
        cmocka_unit_test(steps_that_overlap_for_ages_cost_no_more_than_a_time_can_hold),
    };
    int failures;

    enter_folder();
    failures = cmocka_run_group_tests(cases, NULL, NULL);
    for (const struct target *const *target = targets; *target; target++) {
        const struct CMUnitTest tests[] = {
            {.name = (*target)->name, .test_func = seeds_pass, .initial_state = (void *)*target},
        };

        failures += cmocka_run_group_tests(tests, NULL, NULL);
    }
    leave_folder();
    return failures != 0;
}
