/* Which files the spool keeps, and which it drops, when it cannot read or write. */
#include "plugin/clickhouse/spool.h"
#include "tests/support/check.h"

#include <stdio.h>
#include <sys/resource.h>

#define ROWS "some rows"

struct rig {
    char folder[64], file[128];
    struct spool *spool;
};

/* Without this, AddressSanitizer aborts when an allocation fails. */
const char *__asan_default_options(void);

const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1";
}

/* Opens a spool with one file of one row, whose name claims `size` bytes. Takes its batch. */
static struct batch *open_rig(struct rig *rig, size_t size)
{
    const struct buffer rows = {.data = (char[]){ROWS}, .size = sizeof(ROWS)};
    struct buffer packed = {0};
    bool has_more;

    *rig = (struct rig){.folder = "/tmp/rankscope-spool-XXXXXX"};
    assert_non_null(mkdtemp(rig->folder));
    snprintf(rig->file, sizeof(rig->file), "%s/%016d-0-1-%zu.rows", rig->folder, 1, size);
    assert_true(gzip_pack(&packed, &rows));
    FILE *file = fopen(rig->file, "w");
    assert_non_null(file);
    assert_int_equal(fwrite(packed.data, packed.size, 1, file), 1);
    assert_int_equal(fclose(file), 0);
    buffer_free(&packed);
    assert_int_equal(spool_open(&rig->spool, rig->folder, 64 * MIB, -1, NULL), 0);
    return spool_take(rig->spool, TABLE_STEPS, MIB, &has_more);
}

static struct spool_counts close_rig(struct rig *rig)
{
    struct spool_counts counts;

    spool_free(rig->spool, &counts);
    unlink(rig->file);
    assert_int_equal(rmdir(rig->folder), 0);
    return counts;
}

static void a_sound_file_outlasts_a_lack_of_memory(void **state)
{
    /* No allocator can grow this buffer. */
    struct buffer too_large = {.size = SIZE_MAX / 4}, out = {0};
    struct rig rig;
    struct batch *list = open_rig(&rig, sizeof(ROWS));
    error_text error;

    assert_int_equal(spool_read(rig.spool, &list, &too_large, &error), -ENOMEM);
    assert_int_equal(access(rig.file, F_OK), 0);
    assert_int_equal(spool_read(rig.spool, &list, &out, &error), 0);
    assert_string_equal(out.data, ROWS);
    buffer_free(&out);
    spool_release(rig.spool, list, BATCH_SENT, true);

    struct spool_counts counts = close_rig(&rig);
    assert_int_equal(counts.sent, 1);
    assert_int_equal(counts.dropped, 0);
}

static void a_file_that_claims_the_largest_size_is_dropped(void **state)
{
    struct buffer out = {0};
    struct rig rig;
    struct batch *list = open_rig(&rig, 2 * BATCH_BYTES);
    error_text error;

    assert_int_equal(spool_read(rig.spool, &list, &out, &error), 0);
    assert_null(list);
    assert_int_equal(out.size, 0);
    assert_int_equal(access(rig.file, F_OK), -1);
    buffer_free(&out);
    assert_int_equal(close_rig(&rig).dropped, 1);
}

/* Its size could not be allocated, so it would be retried for ever. */
static void a_file_that_claims_more_is_never_queued(void **state)
{
    const size_t sizes[] = {2 * BATCH_BYTES + 1, UINT32_MAX, SIZE_MAX};

    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct rig rig;

        assert_null(open_rig(&rig, sizes[i]));
        assert_int_equal(close_rig(&rig).spooled, 0);
    }
}

/* One row of bytes that do not compress. */
static struct batch *random_batch(void)
{
    struct batch *batch = calloc(1, sizeof(*batch));

    assert_non_null(batch);
    long *words = buffer_grow(&batch->bytes, BATCH_BYTES);
    assert_non_null(words);
    for (size_t i = 0; i < BATCH_BYTES / sizeof(*words); i++)
        words[i] = (long)((unsigned long)mrand48() << 32 ^ (uint32_t)mrand48());
    batch->table = TABLE_STEPS;
    batch->rows = 1;
    return batch;
}

static void saved_files_stay_when_deleting_them_would_not_let_a_write_succeed(void **state)
{
    const unsigned batches = 20; /* of 1 MiB, against the 16 MiB that may wait in memory */
    struct rig rig;
    struct batch *list = open_rig(&rig, sizeof(ROWS));
    struct rlimit limit;

    spool_release(rig.spool, list, BATCH_RETRY, false);
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}), 0);
    for (unsigned i = 0; i < batches; i++)
        spool_put(rig.spool, random_batch());
    spool_drain(rig.spool);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);

    struct spool_counts counts = spool_counts(rig.spool);
    assert_int_equal(access(rig.file, F_OK), 0);
    assert_in_range(counts.dropped, batches - 16, batches - 15);
    assert_int_equal(counts.spooled + counts.dropped, batches + 1);
    while ((list = spool_take(rig.spool, TABLE_STEPS, MIB, &(bool){false})))
        spool_release(rig.spool, list, BATCH_SENT, true);
    close_rig(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sound_file_outlasts_a_lack_of_memory),
        cmocka_unit_test(a_file_that_claims_the_largest_size_is_dropped),
        cmocka_unit_test(a_file_that_claims_more_is_never_queued),
        cmocka_unit_test(saved_files_stay_when_deleting_them_would_not_let_a_write_succeed),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
