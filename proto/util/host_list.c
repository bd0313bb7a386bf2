/* Expands a Slurm host list into names, and folds names back into such a list. */
#include "proto/util/host_list.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#define SEPARATORS ", \t\r\n"
#define MAX_DIGITS 9
/* Limits the names expanded, duplicates included, because those take time but add no host. */
#define MAX_EXPANDED (16 * MAX_HOSTS)
#define FOLDED_NUMBERS 4
#define MORE_BYTES sizeof("] and 4294967295 more")

struct host_parser {
    struct table *hosts;
    const char *item, *end; /* the item, up to its port */
    int quoted_length;      /* how much of it a message quotes */
    uint16_t port;
    size_t expanded_count;
    char name[MAX_HOST_NAME_BYTES + 1];
    error_text *error;
};

static int fail_item(const struct host_parser *parser, const char *why)
{
    return fail(parser->error, -EINVAL, "\"%.*s\" in the host list %s", parser->quoted_length,
                parser->item, why);
}

static int add_host(struct host_parser *parser, size_t length)
{
    char label[sizeof(parser->name) + sizeof("[]:65535")];

    parser->name[length] = '\0';
    const char *format = strchr(parser->name, ':') ? "[%s]:%u" : "%s:%u";
    int size =
        snprintf(label, sizeof(label), parser->port ? format : "%s", parser->name, parser->port);
    if (++parser->expanded_count > MAX_EXPANDED)
        return fail(parser->error, -E2BIG, "the host list repeats its hosts too often");
    if (table_find(parser->hosts, label, (size_t)size))
        return 0;
    if (table_count(parser->hosts) >= MAX_HOSTS)
        return fail(parser->error, -E2BIG, "the host list has more than %d hosts", MAX_HOSTS);
    struct listed_host *host =
        table_add(parser->hosts, label, (size_t)size, sizeof(*host) + length + 1);
    if (!host)
        return fail_memory(parser->error);
    host->port = parser->port;
    memcpy(host->name, parser->name, length + 1);
    return 0;
}

/* Parses a number and advances past it. Returns its digit count, or 0 if absent or too long. */
static int read_number(const char **at, unsigned *value)
{
    size_t digits = strspn(*at, "0123456789");

    if (digits > MAX_DIGITS)
        return 0;
    for (*value = 0; isdigit((unsigned char)**at); ++*at)
        *value = *value * 10 + (unsigned)(**at - '0');
    return (int)digits;
}

/* NOLINTNEXTLINE(misc-no-recursion): each level lengthens the name, which is bounded. */
static int expand(struct host_parser *parser, const char *at, size_t length)
{
    for (; at < parser->end && *at != '['; at++) {
        if (!isalnum((unsigned char)*at) && !strchr(".-_", *at))
            return fail_item(parser, *at == ']' ? "has a ] without a ["
                                                : "has a character that no host name has");
        if (length == MAX_HOST_NAME_BYTES)
            return fail_item(parser, "is too long for a host name");
        parser->name[length++] = *at;
    }
    if (at == parser->end)
        return length ? add_host(parser, length) : fail_item(parser, "has no host name");
    const char *rest = memchr(at, ']', (size_t)(parser->end - at));
    if (!rest)
        return fail_item(parser, "has a [ without a ]");
    while (at++ != rest) {
        unsigned first = 0;
        int width = read_number(&at, &first);
        unsigned last = first;

        if (width && *at == '-') {
            at++;
            width = read_number(&at, &last) ? width : 0;
        }
        if (!width || (*at != ',' && at != rest))
            return fail_item(parser, "needs numbers and ranges in its brackets, such as [01-04,7]");
        if (last < first)
            return fail_item(parser, "has a range that runs backwards");
        for (unsigned number = first; number <= last; number++) {
            size_t room = sizeof(parser->name) - length;
            size_t size = (size_t)snprintf(parser->name + length, room, "%0*u", width, number);
            int result = size < room ? expand(parser, rest + 1, length + size)
                                     : fail_item(parser, "is too long for a host name");

            if (result)
                return result;
        }
    }
    return 0;
}

static int add_ipv6(struct host_parser *parser, const char *from, const char *to)
{
    struct in6_addr address;

    snprintf(parser->name, sizeof(parser->name), "%.*s", (int)MIN(to - from, INET6_ADDRSTRLEN),
             from);
    if (inet_pton(AF_INET6, parser->name, &address) != 1)
        return fail_item(parser,
                         "is neither HOST:PORT nor an IPv6 address, such as [fd00::1]:7000");
    inet_ntop(AF_INET6, &address, parser->name, sizeof(parser->name));
    return add_host(parser, strlen(parser->name));
}

static int parse_item(struct host_parser *parser)
{
    size_t size = (size_t)(parser->end - parser->item);
    const char *first = memchr(parser->item, ':', size), *last = memrchr(parser->item, ':', size);
    bool is_ipv6 = first != last;

    parser->quoted_length = (int)MIN(size, 80);
    parser->port = 0;
    if (last && (!is_ipv6 || last[-1] == ']')) {
        const char *at = last + 1;
        unsigned port;

        if (!read_number(&at, &port) || at != parser->end || !port || port > UINT16_MAX)
            return fail_item(parser, "needs a port from 1 to 65535 after its colon");
        parser->port = (uint16_t)port;
        parser->end = last;
    }
    if (is_ipv6 && *parser->item == '[' && parser->end[-1] == ']')
        return add_ipv6(parser, parser->item + 1, parser->end - 1);
    return is_ipv6 ? add_ipv6(parser, parser->item, parser->end) : expand(parser, parser->item, 0);
}

int host_list_parse(struct table *hosts, const char *text, error_text *error)
{
    struct host_parser parser = {.hosts = hosts, .error = error};

    while (*(text += strspn(text, SEPARATORS))) {
        parser.item = text;
        for (bool inside = false; *text && (inside || !strchr(SEPARATORS, *text)); text++)
            inside = *text == '[' || (inside && *text != ']');
        parser.end = text;
        int result = parse_item(&parser);
        if (result)
            return result;
    }
    return parser.expanded_count ? 0 : fail(error, -EINVAL, "the host list is empty");
}

/* A name, split around the number that may go in brackets. */
struct split {
    const char *name, *suffix;
    int prefix, digits; /* lengths; 0 digits if it has no such number */
    unsigned number;
};

/* Splits a name at its last number, after passing over `skipped` numbers. A port does not count. */
static struct split split_name(const char *name, int skipped)
{
    const char *colon = strchr(name, ':'), *at = colon ? colon : name + strlen(name);
    struct split split = {.name = name};

    while (at > name && colon == strrchr(name, ':')) {
        const char *end = at;

        while (at > name && isdigit((unsigned char)at[-1]))
            at--;
        if (at == end) {
            at--;
        } else if (!skipped--) {
            split.prefix = (int)(at - name);
            split.digits = read_number(&at, &split.number);
            split.suffix = at;
            break;
        }
    }
    return split.digits ? split : (struct split){name, "", (int)strlen(name), 0, 0};
}

static int compare_groups(const struct split *a, const struct split *b)
{
    return ORDER_BY(strncmp(a->name, b->name, (size_t)MIN(a->prefix, b->prefix)),
                    ORDER(a->prefix, b->prefix), ORDER(!b->digits, !a->digits),
                    strcmp(a->suffix, b->suffix));
}

static int compare_splits(const void *left, const void *right)
{
    const struct split *a = left, *b = right;

    return ORDER_BY(compare_groups(a, b), ORDER(a->digits, b->digits), ORDER(a->number, b->number));
}

/* The end of the range that begins at `first`. */
static const struct split *range_end(const struct split *first, const struct split *end)
{
    const struct split *next = first + 1;

    while (next < end && !compare_groups(first, next) && next->number == next[-1].number + 1 &&
           next->digits == snprintf(NULL, 0, "%0*u", first->digits, next->number))
        next++;
    return next;
}

/* Returns how many names did not fit. */
static size_t write_list(char *out, size_t size, const struct split *splits, size_t count)
{
    const struct split *end = splits + count, *first = splits;
    size_t used = 0, whole = 0;
    bool inside = false;

    *out = '\0';
    for (const struct split *next; first < end; first = next) {
        char range[2 * MAX_DIGITS + 2] = "";

        next = range_end(first, end);
        bool continues = next < end && !compare_groups(first, next);
        bool opens = !inside && (continues || next > first + 1);
        if (first->digits)
            snprintf(range, sizeof(range), next > first + 1 ? "%0*u-%0*u" : "%0*u", first->digits,
                     first->number, first->digits, next[-1].number);
        size_t length = (size_t)snprintf(out + used, size - used, "%s%.*s%s%s%s%s", used ? "," : "",
                                         inside ? 0 : first->prefix, first->name, opens ? "[" : "",
                                         range, inside || opens ? "]" : "", first->suffix);
        if (used + length + (next < end ? MORE_BYTES : 1) > size)
            break;
        whole = used + length;
        used = whole - (continues ? 1 + strlen(first->suffix) : 0);
        inside = continues;
    }
    size_t left = (size_t)(end - first);
    if (left && inside)
        snprintf(out + used, size - used, "]%s", first->suffix);
    if (left)
        snprintf(out + whole, size - whole, whole ? " and %zu more" : "%zu host(s)", left);
    return left;
}

static size_t fold_at(char *out, size_t size, const char *const *names, size_t count,
                      struct split *splits, int skipped)
{
    size_t distinct = 0;

    for (size_t i = 0; i < count; i++)
        splits[i] = split_name(names[i], skipped);
    qsort(splits, count, sizeof(*splits), compare_splits);
    for (size_t i = 0; i < count; i++)
        if (!distinct || compare_splits(&splits[distinct - 1], &splits[i]))
            splits[distinct++] = splits[i];
    return write_list(out, size, splits, distinct);
}

char *host_list_fold(char *out, size_t size, const char *const *names, size_t count)
{
    struct split *splits = calloc(count + 1, sizeof(*splits));
    size_t best_cost = SIZE_MAX;
    int best = 0;

    if (!splits) {
        snprintf(out, size, "%zu host(s)", count);
        return out;
    }
    /* Fold at the number that leaves out the fewest names, and then gives the shortest list. */
    for (int skipped = 0; skipped < FOLDED_NUMBERS; skipped++) {
        size_t cost = fold_at(out, size, names, count, splits, skipped) * size;

        cost += strlen(out);
        best = cost < best_cost ? skipped : best;
        best_cost = MIN(best_cost, cost);
    }
    fold_at(out, size, names, count, splits, best);
    free(splits);
    return out;
}
