/* The test double, as code that reports and a collector would use it. */
#define RANKSCOPE_DECLARE_MSPROF
#include "tests/support/check.h"

#include <rankscope/reporter_double.h>
#include <string.h>

static struct {
    uint32_t calls, module, operation, length;
    void *data;
} seen;

static int reset(void **state)
{
    rankscope_double_reset();
    memset(&seen, 0, sizeof(seen));
    return 0;
}

static int32_t refuse(uint32_t module, uint32_t operation, void *data, uint32_t length)
{
    seen = (typeof(seen)){seen.calls + 1, module, operation, length, data};
    return -7;
}

static int32_t handle(uint32_t kind, void *data, uint32_t length)
{
    return refuse(0, kind, data, length);
}

static int32_t on_device(void *data, uint32_t length)
{
    return refuse(((struct rankscope_device_state *)data)->device_id, 0, NULL, length);
}

static uint64_t hash_by_length(const char *text, size_t length)
{
    return length;
}

static void reports_are_recorded_in_order_as_copies(void **state)
{
    char record[256] = "first";
    struct rankscope_reporter_data tagged = {.tag = "some.tag", .length = 4, .data = "abc"};

    assert_int_equal(MsprofReportApi(1, record), 0);
    strcpy(record, "later");
    assert_int_equal(MsprofReportEvent(1, record), 0);
    assert_int_equal(MsprofReportCompactInfo(0, record, 64), 0);
    assert_int_equal(MsprofReportAdditionalInfo(1, record, 256), 0);
    assert_int_equal(MsprofReportData(3, RANKSCOPE_REPORTER_REPORT, &tagged, sizeof(tagged)), 0);
    assert_int_not_equal(MsprofReportApi(1, NULL), 0);
    assert_int_equal(rankscope_double_report_count(), 5);
    for (uint32_t i = 0; i < 4; i++) {
        const struct rankscope_double_report *report = rankscope_double_report(i);

        assert_int_equal(report->operation, 5 + i);
        assert_int_equal(report->aging, i != 2);
        assert_int_equal(report->length, ((size_t[]){40, 40, 64, 256})[i]);
        assert_string_equal(report->data, i ? "later" : "first");
    }
    assert_int_equal(rankscope_double_report(4)->module, 3);
    assert_string_equal(rankscope_double_report(4)->tag, "some.tag");
    assert_string_equal(rankscope_double_report(4)->data, "abc");
    assert_null(rankscope_double_report(5));
    assert_int_equal(rankscope_double_unrecorded(), 0);
}

static void a_replaced_report_function_gets_each_report_and_decides_the_result(void **state)
{
    char record[64] = {0};

    rankscope_double_set_report(refuse);
    assert_int_equal(MsprofReportCompactInfo(1, record, sizeof(record)), -7);
    assert_true(seen.operation == 7 && seen.length == 64 && seen.data == record);
    assert_int_equal(MsprofReportData(4, RANKSCOPE_REPORTER_INIT, NULL, 0), -7);
    assert_true(seen.module == 4 && seen.operation == 1);
    rankscope_double_reset();
    assert_int_equal(MsprofReportApi(1, record), 0);
    assert_int_equal(seen.calls, 2);
    assert_int_equal(rankscope_double_report_count(), 1);
}

static void hashes_are_counted_remembered_and_replaceable(void **state)
{
    const uint64_t id = (uint64_t)('a' * 29 + 'b') << 32 | ('a' * 131 + 'b');
    struct rankscope_reporter_hash legacy = {.length = 2, .text = "ab"};

    assert_int_equal(MsprofGetHashId("abc", 2), id);
    assert_int_equal(MsprofReportData(0, RANKSCOPE_REPORTER_HASH, &legacy, sizeof(legacy)), 0);
    assert_int_equal(legacy.id, id);
    assert_string_equal(rankscope_double_hashed_text(id), "ab");
    rankscope_double_set_hash(hash_by_length);
    assert_int_equal(MsprofStr2Id("four", 4), 4);
    assert_int_equal(rankscope_double_hash_count(), 3);
    rankscope_double_set_report(refuse);
    assert_int_equal(rankscope_double_hash_count(), 0);
    rankscope_double_reset();
    assert_null(rankscope_double_hashed_text(id));
    assert_int_equal(MsprofStr2Id("ab", 2), id);
}

static void types_are_looked_up_by_level_and_id(void **state)
{
    assert_int_equal(MsprofRegTypeInfo(10000, 5, "launching"), 0);
    assert_int_equal(MsprofRegTypeInfo(10000, 5, "launch"), 0);
    assert_int_not_equal(MsprofRegTypeInfo(10000, 6, NULL), 0);
    assert_string_equal(rankscope_double_type_name(10000, 5), "launch");
    assert_null(rankscope_double_type_name(5000, 5));
    assert_null(rankscope_double_type_name(10000, 6));
    rankscope_double_reset();
    assert_null(rankscope_double_type_name(10000, 5));
}

static void late_handlers_and_collectors_learn_what_they_missed(void **state)
{
    static char command[5424];

    assert_int_not_equal(profSetProfCommand(command, 100), 0);
    assert_int_equal(profSetProfCommand(command, sizeof(command)), 0);
    assert_int_equal(MsprofRegisterCallback(4, handle), 0);
    assert_true(seen.calls == 2 && seen.operation == 1 && seen.length == sizeof(command));
    assert_int_equal(profSetProfCommand(command, sizeof(command)), 0);
    assert_int_equal(seen.calls, 3);

    MsprofNotifySetDevice(0, 2, true);
    MsprofNotifySetDevice(0, 3, true);
    MsprofNotifySetDevice(0, 3, false);
    assert_int_equal(MsprofRegisterProfileCallback(16, (void *)on_device, sizeof(void *)), 0);
    assert_true(seen.calls == 4 && seen.module == 2 && seen.length == 12);
    assert_int_not_equal(MsprofRegisterProfileCallback(17, (void *)on_device, sizeof(void *)), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(reports_are_recorded_in_order_as_copies, reset),
        cmocka_unit_test_teardown(
            a_replaced_report_function_gets_each_report_and_decides_the_result, reset),
        cmocka_unit_test_teardown(hashes_are_counted_remembered_and_replaceable, reset),
        cmocka_unit_test_teardown(types_are_looked_up_by_level_and_id, reset),
        cmocka_unit_test_teardown(late_handlers_and_collectors_learn_what_they_missed, reset),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
