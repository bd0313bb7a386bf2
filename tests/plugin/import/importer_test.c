/* What an importer must do and need not do, shown by the smallest one. */
#include "plugin/import/importer.h"
#include "tests/support/check.h"

#define RANKS 2
#define STEPS 3

/* It stands for a file that has each step of every rank in turn. */
static int convert(struct import *import, error_text *error)
{
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        struct imported_process *process = import_add_process(import, "node", "");

        if (!process)
            return -ENOMEM;
        process->has_rank = true;
        process->trainer.rank = rank;
    }
    for (int64_t number = 0; number < STEPS; number++) {
        BUFFER_EACH(struct imported_process, process, &import->processes) {
            const activity_t step = {.kind = RANKSCOPE_MARKER,
                                     .name = "step",
                                     .domain = DOMAIN_STEP,
                                     .id = (uint64_t)number,
                                     .pid = process->trainer.rank,
                                     .start_ns = (number + 1) * SECOND_NS,
                                     .end_ns = (number + 2) * SECOND_NS};

            if (!import_add_record(import, process, &step))
                return -ENOMEM;
        }
    }
    return 0;
}

static const struct importer importer = {.name = "example", .convert = convert};

struct expected {
    uint32_t rank;
    uint64_t step;
};

static int check_step(void *context, const struct rankscope_trainer *trainer,
                      const activity_t *step)
{
    struct expected *expected = context;

    assert_int_equal(step->pid, expected->rank);
    assert_int_equal(step->id, expected->step++);
    return 0;
}

static void each_record_reaches_its_own_process_with_no_call_to_end_a_chunk(void **state)
{
    char *bytes;
    size_t size;
    struct import import = {
        .importer = &importer, .path = "file", .out = open_memstream(&bytes, &size)};
    struct arena arena;

    arena_init(&arena, MIB);
    assert_int_equal(import_run(&import, NULL), 0);
    assert_int_equal(BUFFER_COUNT(&import.processes, struct imported_process), RANKS);
    BUFFER_EACH(const struct imported_process, process, &import.processes) {
        struct expected expected = {.rank = process->trainer.rank};

        BUFFER_EACH(const struct imported_chunk, place, &process->chunks) {
            struct chunk chunk;

            assert_int_equal(chunk_unpack(&chunk, &arena, bytes + place->offset, place->size), 0);
            assert_int_equal(chunk_each(&chunk, check_step, &expected), 0);
        }
        assert_int_equal(expected.step, STEPS);
    }
    arena_release(&arena);
    import_free(&import);
    fclose(import.out);
    free(bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_record_reaches_its_own_process_with_no_call_to_end_a_chunk),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
