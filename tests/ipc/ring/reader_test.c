/* Rings that are unsafe to map, half written, or scribbled over. */
#include "ipc/ring/reader.h"
#include "tests/support/check.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define RING_BYTES (sizeof(struct ring) + RING_MIN_BYTES)

struct fixture {
    struct ring_reader reader;
    uint64_t seen, sum;
};

static int make_ring(size_t size, int seals, uint64_t magic)
{
    int fd = memfd_create("test", MFD_ALLOW_SEALING);

    assert_int_equal(ftruncate(fd, (off_t)size), 0);
    assert_int_equal(write(fd, &magic, sizeof(magic)), sizeof(magic));
    assert_int_equal(fcntl(fd, F_ADD_SEALS, seals), 0);
    return fd;
}

static int set_up(void **state)
{
    struct fixture *fixture = *state = calloc(1, sizeof(*fixture));
    int fd = make_ring(RING_BYTES, F_SEAL_SHRINK, RING_MAGIC);
    int result = ring_reader_open(&fixture->reader, fd, NULL);

    close(fd);
    return result;
}

static int tear_down(void **state)
{
    ring_reader_close(&((struct fixture *)*state)->reader);
    free(*state);
    return 0;
}

/* Three words, so that records straddle the end of the ring. */
static void add_record(struct fixture *fixture, uint64_t value, bool finished)
{
    struct ring *ring = fixture->reader.ring;
    const uint64_t words[] = {finished ? ring_stamp(ring->head, 16) : 0, RING_CLOCK, value};

    for (size_t i = 0; i < COUNT_OF(words); i++, ring->head += 8)
        memcpy(ring->data + ring->head % RING_MIN_BYTES, &words[i], 8);
}

static bool on_record(void *context, void *payload, size_t size)
{
    struct fixture *fixture = context;

    fixture->seen++;
    fixture->sum += size == 16 ? ((uint64_t *)payload)[1] : 0;
    return true;
}

static bool on_log_entry(void *context, const struct kept_entry *entry, bool is_repeat)
{
    return false;
}

static struct ring_drain drain(struct fixture *fixture, bool writer_is_gone)
{
    struct ring_drain result = {.on_record = on_record,
                                .on_log_entry = on_log_entry,
                                .context = fixture,
                                .writer_is_gone = writer_is_gone};

    ring_reader_drain(&fixture->reader, &result);
    return result;
}

static void assert_refused(int fd, const char *why)
{
    struct ring_reader reader;
    error_text error;

    assert_int_equal(ring_reader_open(&reader, fd, &error), -EINVAL);
    assert_non_null(strstr(error.text, why));
    close(fd);
}

static void a_ring_that_could_fault_or_is_no_ring_is_refused(void **state)
{
    int huge = memfd_create("test", MFD_ALLOW_SEALING | MFD_HUGETLB);

    assert_refused(make_ring(RING_BYTES, F_SEAL_GROW, RING_MAGIC), "sealed");
    assert_refused(open("/dev/zero", O_RDWR), "sealed");
    assert_refused(make_ring(4096, F_SEAL_SHRINK, RING_MAGIC), "4096 bytes");
    assert_refused(make_ring(RING_BYTES + 8, F_SEAL_SHRINK, RING_MAGIC), "power of two");
    assert_refused(make_ring(sizeof(struct ring) + 2 * RING_MAX_BYTES, F_SEAL_SHRINK, RING_MAGIC),
                   "64 MiB");
    assert_refused(make_ring(RING_BYTES, F_SEAL_SHRINK, 1), "unknown layout");
    if (huge >= 0 && !fcntl(huge, F_ADD_SEALS, F_SEAL_SHRINK))
        assert_refused(huge, "plain memfd");
    else
        print_message("not checked: this Linux has no sealed hugetlb memfd\n");
}

static void records_come_whole_over_many_wraparounds(void **state)
{
    struct fixture *fixture = *state;

    for (uint64_t i = 1; i <= 20000; i++) {
        add_record(fixture, i, true);
        if (i % 1000 == 0)
            assert_int_equal(drain(fixture, false).damaged, 0);
    }
    assert_int_equal(fixture->seen, 20000);
    assert_int_equal(fixture->sum, 20000 * 20001 / 2);
}

static void a_record_that_its_writer_died_in_does_not_hide_those_behind_it(void **state)
{
    struct fixture *fixture = *state;

    add_record(fixture, 1, true);
    add_record(fixture, 2, false);
    add_record(fixture, 4, true);
    assert_true(drain(fixture, false).half_written);
    assert_int_equal(fixture->sum, 1);
    assert_int_equal(drain(fixture, true).damaged, 1);
    assert_int_equal(fixture->sum, 5);
}

static void a_slot_is_half_written_only_between_its_claim_and_its_span(void **state)
{
    struct fixture *fixture = *state;
    struct ring_slot *slot = &fixture->reader.ring->slots[65];

    fixture->reader.ring->touched[1] = 2;
    slot->uses = 3;
    assert_true(drain(fixture, false).half_written);
    slot->published = 3;
    assert_false(drain(fixture, false).half_written);
    slot->published = 0;
    slot->uses = 4;
    assert_false(drain(fixture, false).half_written);
}

static void a_span_that_has_ended_but_still_holds_its_slot_is_not_open(void **state)
{
    static const uint16_t types[] = {RING_STEP, RING_RANGE, RING_API, RING_COLLECTIVE,
                                     RING_ASYNC_COLLECTIVE};
    struct fixture *fixture = *state;
    struct ring *ring = fixture->reader.ring;
    struct ring_slot *slot = &ring->slots[1];

    ring->touched[0] = 2;
    for (uint32_t i = 0; i < COUNT_OF(types); i++) {
        uint64_t stamp = ring_stamp(ring->head, sizeof(slot->span));

        slot->published = slot->uses = 2 * i + 1;
        slot->span = (struct ring_span){.type = types[i], .slot = 1, .serial = slot->uses};
        drain(fixture, false);
        assert_non_null(ring_reader_next_open(&fixture->reader, &(size_t){0}));
        memcpy(mempcpy(ring->data + ring->head, &stamp, sizeof(stamp)), &slot->span,
               sizeof(slot->span));
        ring->head += ring_record_size(sizeof(slot->span));
        drain(fixture, true);
        assert_null(ring_reader_next_open(&fixture->reader, &(size_t){0}));
    }
}

static void a_scribbled_ring_is_reported_and_then_works_again(void **state)
{
    struct fixture *fixture = *state;
    uint64_t seed = 5, *words = (uint64_t *)fixture->reader.ring;

    for (int round = 0; round < 20; round++) {
        const struct ring_span *span;

        for (size_t i = 0; i < RING_BYTES / 8; i++)
            words[i] = next_random(&seed);
        if (round % 2)
            fixture->reader.ring->head = fixture->reader.tail + 4096;
        assert_true(drain(fixture, true).damaged > 0);
        for (size_t i = 0; (span = ring_reader_next_open(&fixture->reader, &i));)
            assert_in_range(span->size, 0, sizeof(struct ring_slot) - 9);
    }
    add_record(fixture, 9, true);
    drain(fixture, false);
    assert_int_equal(fixture->seen, 1);
    assert_int_equal(fixture->sum, 9);
}

struct restart {
    int fd;
    uint64_t checks;
};

/* A monitor that starts now finds the ring as a kill at this moment would leave it. */
static bool check_count(void *context, void *payload, size_t size)
{
    struct restart *restart = context;
    struct ring_reader next;

    assert_int_equal(ring_reader_open(&next, restart->fd, NULL), 0);
    assert_int_equal(next.ring->taken, next.tail / ring_record_size(16));
    ring_reader_close(&next);
    restart->checks++;
    return true;
}

static void a_monitor_that_is_killed_as_it_reads_leaves_the_count_of_what_it_took(void **state)
{
    struct restart restart = {.fd = make_ring(RING_BYTES, F_SEAL_SHRINK, RING_MAGIC)};
    struct fixture fixture = {0};

    assert_int_equal(ring_reader_open(&fixture.reader, restart.fd, NULL), 0);
    for (int i = 0; i < 1100; i++)
        add_record(&fixture, 1, true);
    ring_reader_drain(&fixture.reader,
                      &(struct ring_drain){.on_record = check_count, .context = &restart});
    assert_int_equal(restart.checks, 1100);
    fixture.reader.ring->taken = 1024; /* the last store of all did not happen */
    check_count(&restart, NULL, 0);
    ring_reader_close(&fixture.reader);
    close(restart.fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_ring_that_could_fault_or_is_no_ring_is_refused),
        cmocka_unit_test(a_monitor_that_is_killed_as_it_reads_leaves_the_count_of_what_it_took),
        cmocka_unit_test_setup_teardown(records_come_whole_over_many_wraparounds, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(
            a_record_that_its_writer_died_in_does_not_hide_those_behind_it, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_slot_is_half_written_only_between_its_claim_and_its_span,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_span_that_has_ended_but_still_holds_its_slot_is_not_open,
                                        set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_scribbled_ring_is_reported_and_then_works_again, set_up,
                                        tear_down),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
