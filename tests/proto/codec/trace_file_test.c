/* Records through chunks and files, whole and broken. */
#include "proto/codec/trace_file.h"
#include "proto/codec/wire.h"
#include "tests/support/check.h"

static const struct rankscope_trainer trainer = {"node0", "job", 2, 3, 1000, 77, 1, 8, 5, 6, 7};

static void write_trace(struct buffer *file, struct records *written, size_t chunks, size_t each,
                        size_t *ends)
{
    struct chunk_builder *builder = chunk_builder_new();
    uint64_t seed = 1;

    assert_true(trace_append_version(file));
    for (size_t c = 0; c < chunks; c++) {
        for (size_t i = 0; i < each; i++) {
            const activity_t activity = random_record(&seed);

            records_add(written, &activity);
            assert_int_equal(chunk_builder_add(builder, &activity), 0);
        }
        assert_int_equal(chunk_builder_finish(builder, &trainer, 1000, file), 0);
        ends[c] = file->size;
    }
    assert_true(trace_append_end(file, (char *[]){"a note"}, 1));
    chunk_builder_free(builder);
}

/* Returns whether the trace was complete. */
static bool read_trace(const void *data, size_t size, struct records *out)
{
    struct trace_reader reader;
    bool complete;

    assert_int_equal(trace_reader_open_page(&reader, data, size), 0);
    complete =
        !trace_reader_each(&reader, records_visit, out, NULL) && reader.complete && !reader.damaged;
    trace_reader_close(&reader);
    return complete;
}

static void every_field_of_every_kind_survives(void **state)
{
    struct records written = {0}, read = {0};
    struct buffer file = {0};
    size_t ends[3];

    write_trace(&file, &written, 3, 2000, ends);
    assert_true(read_trace(file.data, file.size, &read));
    assert_same_records(&written, &read);
    records_free(&written);
    records_free(&read);
    buffer_free(&file);
}

static void a_file_cut_anywhere_opens_to_its_last_whole_chunk_and_is_not_complete(void **state)
{
    struct records written = {0};
    struct buffer file = {0};
    size_t ends[3];

    write_trace(&file, &written, 3, 5, ends);
    for (size_t size = 2; size < file.size; size++) {
        struct records read = {0};

        assert_false(read_trace(file.data, size, &read));
        assert_int_equal(records_count(&read, 0),
                         5 * ((size >= ends[0]) + (size >= ends[1]) + (size >= ends[2])));
        records_free(&read);
    }
    records_free(&written);
    buffer_free(&file);
}

static void a_changed_byte_gives_only_records_that_are_safe_to_use(void **state)
{
    struct records written = {0};
    struct buffer file = {0};
    uint64_t seed = 7;
    size_t ends[2];

    write_trace(&file, &written, 2, 30, ends);
    for (int round = 0; round < 5000; round++) {
        uint8_t *byte = (uint8_t *)file.data + next_random(&seed) % file.size, before = *byte;
        struct records read = {0};

        *byte = (uint8_t)next_random(&seed);
        read_trace(file.data, file.size, &read);
        for (size_t i = 0; i < records_count(&read, 0); i++)
            assert_in_range(records_at(&read, 0, i)->end_ns, records_at(&read, 0, i)->start_ns,
                            MAX_TIME_NS);
        records_free(&read);
        *byte = before;
    }
    records_free(&written);
    buffer_free(&file);
}

static void a_kind_from_a_later_version_is_a_gap_and_bad_text_is_repaired(void **state)
{
    /* A trainer, the strings "" and "\xff", an API call of that name, and field 99 as a kind. */
    static const char page[] =
        "\x12\x12\x0a\x00\x1a\x00\x1a\x01\xff\x22\x04\x22\x02\x08\x01\x22\x03\x9a\x06\x00";
    struct records read = {0};

    read_trace(page, sizeof(page) - 1, &read);
    assert_int_equal(records_count(&read, 0), 2);
    assert_string_equal(records_at(&read, RANKSCOPE_API, 0)->name, "\xef\xbf\xbd");
    assert_string_equal(records_at(&read, RANKSCOPE_GAP, 0)->source, "file");
    assert_int_equal(records_lost(&read), 1);
    records_free(&read);
}

static void a_chunk_of_too_many_records_is_refused_before_it_takes_memory(void **state)
{
    struct buffer bytes = {0};
    struct arena arena;
    struct chunk chunk;

    buffer_append(&bytes, "\x0a\x00", 2);
    for (int i = 0; i <= CHUNK_MAX_RECORDS; i++)
        buffer_append(&bytes, "\x22\x00", 2);
    arena_init(&arena, CHUNK_ARENA_BYTES);
    assert_int_equal(chunk_unpack(&chunk, &arena, bytes.data, bytes.size), -EBADMSG);
    assert_int_equal(arena.total, 0);
    assert_int_equal(chunk_unpack(&chunk, &arena, bytes.data, bytes.size - 2), 0);
    assert_int_equal(chunk_count(&chunk), CHUNK_MAX_RECORDS);
    assert_in_range(arena.total, 0, 16 * MIB);
    arena_release(&arena);
    buffer_free(&bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_field_of_every_kind_survives),
        cmocka_unit_test(a_file_cut_anywhere_opens_to_its_last_whole_chunk_and_is_not_complete),
        cmocka_unit_test(a_changed_byte_gives_only_records_that_are_safe_to_use),
        cmocka_unit_test(a_kind_from_a_later_version_is_a_gap_and_bad_text_is_repaired),
        cmocka_unit_test(a_chunk_of_too_many_records_is_refused_before_it_takes_memory),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
