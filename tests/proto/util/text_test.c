/* Repairing and escaping text, and quantities as people type them. */
#include "proto/util/text.h"
#include "tests/support/check.h"

#define BAD "\xef\xbf\xbd"

static void repair_keeps_utf8_and_replaces_the_rest(void **state)
{
    static const char *const cases[][2] = {
        {"前向 😀\n", "前向 😀\n"},      {"a\xe5\x89", "a" BAD BAD},
        {"\xc0\xaf", BAD BAD},         {"\xed\xa0\x80", BAD BAD BAD},
        {"\xe0\x80\x80", BAD BAD BAD}, {"\xf4\x90\x80\x80", BAD BAD BAD BAD},
    };
    char out[32];

    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(text_repair(out, sizeof(out), cases[i][0]), cases[i][1]);
    assert_string_equal(text_repair(out, 6, "前向"), "前");
}

static void printable_text_has_no_control_characters(void **state)
{
    char out[64];

    assert_string_equal(text_printable(out, sizeof(out), "é\033[2J\n\x7f\xc2\x9b\xff"),
                        "é\\x1b[2J\\x0a\\x7f\\xc2\\x9b\\xff");
}

static void quantities_are_read_whole_or_not_at_all(void **state)
{
    static const char *const wrong[] = {"",       "2",   "s",    "-1s",  "1,5s",
                                        "1.2.3s", "1.s", "2sec", "1e3s", "9999999999h"};
    uint64_t number;
    int64_t ns;

    assert_true(text_to_duration("1.5s", &ns) && ns == 1500000000);
    assert_true(text_to_duration("100 us", &ns) && ns == 100000);
    assert_true(text_to_duration(".5m", &ns) && ns == 30000000000);
    assert_true(text_to_duration("0", &ns) && ns == 0);
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(text_to_duration(wrong[i], &ns));
    assert_true(text_to_size("1.5GiB", &number) && number == 1610612736);
    assert_true(text_to_size("65536", &number) && number == 65536);
    assert_false(text_to_number("18446744073709551616", UINT64_MAX, &number));
    assert_false(text_to_number("-1", UINT64_MAX, &number));
    assert_string_equal(text_of_duration(12500000).text, "12.5 ms");
    assert_string_equal(text_of_size(1536).text, "1.50 KiB");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(repair_keeps_utf8_and_replaces_the_rest),
        cmocka_unit_test(printable_text_has_no_control_characters),
        cmocka_unit_test(quantities_are_read_whole_or_not_at_all),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
