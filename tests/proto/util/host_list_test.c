/* Host lists, read and written. */
#include "proto/util/host_list.h"
#include "tests/support/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *expanded(const char *text)
{
    static char out[512];
    struct table hosts = {0};
    error_text error;
    size_t used = 0;

    if (host_list_parse(&hosts, text, &error))
        snprintf(out, sizeof(out), "%.500s", error.text);
    else
        TABLE_EACH(listed_host, host, &hosts)
            used += (size_t)snprintf(out + used, sizeof(out) - used, "%s%s", used ? " " : "",
                                     (const char *)table_key(host));
    table_clear(&hosts);
    return out;
}

static const char *folded(const char *text, size_t size)
{
    static const char *names[MAX_HOSTS];
    static char out[512];
    struct table hosts = {0};
    size_t count = 0;

    assert_int_equal(host_list_parse(&hosts, text, NULL), 0);
    TABLE_EACH(listed_host, host, &hosts)
        names[count++] = table_key(host);
    host_list_fold(out, size, names, count);
    table_clear(&hosts);
    return out;
}

static void lists_expand_in_order_and_without_duplicates(void **state)
{
    static const char *const cases[][2] = {
        {"node[01-03,7]", "node01 node02 node03 node7"},
        {"gpu[1-2]-ib[0-1],x", "gpu1-ib0 gpu1-ib1 gpu2-ib0 gpu2-ib1 x"},
        {"n[8-10],n[098-100]", "n8 n9 n10 n098 n099 n100"},
        {" b a,,b\r\na[1,1]\n", "b a a1"},
        {"n[1-2]:7000,n1,10.0.0.[1-2]", "n1:7000 n2:7000 n1 10.0.0.1 10.0.0.2"},
        {"[FD00:0::1]:70,fd00::2,[fd00::2],::1", "[fd00::1]:70 fd00::2 ::1"},
        {"[1-2]a", "1a 2a"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(expanded(cases[i][0]), cases[i][1]);
}

static void a_host_has_its_name_and_port_apart(void **state)
{
    struct table hosts = {0};
    const struct listed_host *host;

    assert_int_equal(host_list_parse(&hosts, "[::1]:70", NULL), 0);
    host = table_oldest(&hosts);
    assert_string_equal(host->name, "::1");
    assert_int_equal(host->port, 70);
    table_clear(&hosts);
}

static void mistakes_are_named(void **state)
{
    static const char *const cases[][2] = {
        {" ,", "is empty"},
        {"a,n[1-2", "\"n[1-2\" in the host list has a [ without a ]"},
        {"n1]", "a ] without a ["},
        {"n[]", "numbers and ranges"},
        {"n[1,]", "numbers and ranges"},
        {"n[1-]", "numbers and ranges"},
        {"n[a-c]", "numbers and ranges"},
        {"n[[1]]", "numbers and ranges"},
        {"n[1-99999999999]", "numbers and ranges"},
        {"n[4-1]", "backwards"},
        {"n/1", "a character"},
        {"n:", "a port"},
        {"n:65536", "a port"},
        {":70", "no host name"},
        {"a:b:c", "IPv6"},
        {"n[0-65536]", "more than 65536"},
        {"[0-999999999][0-999999999]", "more than 65536"},
        {"[1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1][1,1,1,1]"
         "[1,1,1,1][1,1,1,1]",
         "too often"},
    };
    char name[300] = "";

    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (!strstr(expanded(cases[i][0]), cases[i][1]))
            fail_msg("%s: %s", cases[i][0], expanded(cases[i][0]));
    memset(name, 'a', MAX_HOST_NAME_BYTES);
    assert_string_equal(expanded(name), name);
    memcpy(name + MAX_HOST_NAME_BYTES, "[1]", 4);
    assert_non_null(strstr(expanded(name), "too long"));
}

static void names_fold_into_a_list_that_reads_back(void **state)
{
    static const char *const cases[][2] = {
        {"node03,node01,node02,node07,login", "login,node[01-03,07]"},
        {"n[8-11],n,n08", "n,n[8-9,08,10-11]"},
        {"n[8-11]", "n[8-11]"},
        {"gpu[1-4]-ib0", "gpu[1-4]-ib0"},
        {"n[1-3]:7000,n4", "n4,n[1-3]:7000"},
        {"::1,::2,[::1]:70", "::1,::2,[::1]:70"},
        {"n[00000-65535]", "n[00000-65535]"},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_string_equal(folded(cases[i][0], 512), cases[i][1]);
        assert_string_equal(folded(cases[i][1], 512), cases[i][1]);
    }
    assert_string_equal(folded("n[1,3,5,7,9,11,13,15,17,19,21]-a", 32), "n[1,3,5]-a and 8 more");
    assert_string_equal(folded("a-name-that-is-longer-than-the-room-for-it", 32), "1 host(s)");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_expand_in_order_and_without_duplicates),
        cmocka_unit_test(a_host_has_its_name_and_port_apart),
        cmocka_unit_test(mistakes_are_named),
        cmocka_unit_test(names_fold_into_a_list_that_reads_back),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
