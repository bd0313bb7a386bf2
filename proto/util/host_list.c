/* Expands host lists, and folds names into one. */
#include "proto/util/host_list.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SEPARATORS ", \t\r\n"
#define DIGITS "0123456789"
#define MAX_DIGITS 9
/* Duplicates take time too, so they have a limit of their own. */
#define MAX_MENTIONS (16 * MAX_HOSTS)
#define FOLDED_NUMBERS 4
#define MORE_BYTES sizeof("] and 4294967295 more")

struct expansion {
    struct table *hosts;
    const char *item, *end; /* the item, up to its port */
    int shown;              /* how much of it a message quotes */
    uint16_t port;
    size_t mentions;
    char name[MAX_HOST_NAME_BYTES + 1];
    error_text *error;
};

static int refuse(const struct expansion *e, const char *why)
{
    return fail(e->error, -EINVAL, "\"%.*s\" in the host list %s", e->shown, e->item, why);
}

static int add(struct expansion *e, size_t length)
{
    char label[sizeof(e->name) + sizeof("[]:65535")];
    struct listed_host *host;
    int size;

    e->name[length] = '\0';
    size = snprintf(label, sizeof(label),
                    !e->port               ? "%s"
                    : strchr(e->name, ':') ? "[%s]:%u"
                                           : "%s:%u",
                    e->name, e->port);
    if (++e->mentions > MAX_MENTIONS)
        return fail(e->error, -E2BIG, "the host list repeats its hosts too often");
    if (table_find(e->hosts, label, (size_t)size))
        return 0;
    if (table_count(e->hosts) >= MAX_HOSTS)
        return fail(e->error, -E2BIG, "the host list has more than %d hosts", MAX_HOSTS);
    host = table_add(e->hosts, label, (size_t)size, sizeof(*host) + length + 1);
    if (!host)
        return fail_memory(e->error);
    host->port = e->port;
    memcpy(host->name, e->name, length + 1);
    return 0;
}

/* Returns its number of digits, or 0. */
static int read_number(const char **at, unsigned *value)
{
    size_t digits = strspn(*at, DIGITS);

    if (digits > MAX_DIGITS)
        return 0;
    for (*value = 0; isdigit((unsigned char)**at); ++*at)
        *value = *value * 10 + (unsigned)(**at - '0');
    return (int)digits;
}

/* NOLINTNEXTLINE(misc-no-recursion): each level lengthens the name, which is bounded. */
static int expand(struct expansion *e, const char *at, size_t length)
{
    const char *rest;

    for (; at < e->end && *at != '['; at++) {
        if (!isalnum((unsigned char)*at) && !strchr(".-_", *at))
            return refuse(e, *at == ']' ? "has a ] without a ["
                                        : "has a character that no host name has");
        if (length == MAX_HOST_NAME_BYTES)
            return refuse(e, "is too long for a host name");
        e->name[length++] = *at;
    }
    if (at == e->end)
        return length ? add(e, length) : refuse(e, "has no host name");
    rest = memchr(at, ']', (size_t)(e->end - at));
    if (!rest)
        return refuse(e, "has a [ without a ]");
    while (at++ != rest) {
        unsigned first = 0, last;
        int width = read_number(&at, &first);

        last = first;
        if (width && *at == '-' && (at++, !read_number(&at, &last)))
            width = 0;
        if (!width || (*at != ',' && at != rest))
            return refuse(e, "needs numbers and ranges in its brackets, such as [01-04,7]");
        if (last < first)
            return refuse(e, "has a range that runs backwards");
        for (unsigned number = first; number <= last; number++) {
            size_t room = sizeof(e->name) - length;
            size_t size = (size_t)snprintf(e->name + length, room, "%0*u", width, number);
            int result = size < room ? expand(e, rest + 1, length + size)
                                     : refuse(e, "is too long for a host name");

            if (result)
                return result;
        }
    }
    return 0;
}

static int add_ipv6(struct expansion *e, const char *from, const char *to)
{
    struct in6_addr address;

    snprintf(e->name, sizeof(e->name), "%.*s", (int)MIN(to - from, INET6_ADDRSTRLEN), from);
    if (inet_pton(AF_INET6, e->name, &address) != 1)
        return refuse(e, "is neither HOST:PORT nor an IPv6 address, such as [fd00::1]:7000");
    inet_ntop(AF_INET6, &address, e->name, sizeof(e->name));
    return add(e, strlen(e->name));
}

static int take_item(struct expansion *e)
{
    size_t size = (size_t)(e->end - e->item);
    const char *first = memchr(e->item, ':', size), *last = memrchr(e->item, ':', size);
    bool is_ipv6 = first != last;

    e->shown = (int)MIN(size, 80);
    e->port = 0;
    if (last && (!is_ipv6 || last[-1] == ']')) {
        const char *at = last + 1;
        unsigned port;

        if (!read_number(&at, &port) || at != e->end || !port || port > UINT16_MAX)
            return refuse(e, "needs a port from 1 to 65535 after its colon");
        e->port = (uint16_t)port;
        e->end = last;
    }
    if (is_ipv6 && *e->item == '[' && e->end[-1] == ']')
        return add_ipv6(e, e->item + 1, e->end - 1);
    return is_ipv6 ? add_ipv6(e, e->item, e->end) : expand(e, e->item, 0);
}

int host_list_parse(struct table *hosts, const char *text, error_text *error)
{
    struct expansion e = {.hosts = hosts, .error = error};

    while (*(text += strspn(text, SEPARATORS))) {
        int result;

        e.item = text;
        for (bool inside = false; *text && (inside || !strchr(SEPARATORS, *text)); text++)
            inside = *text == '[' || (inside && *text != ']');
        e.end = text;
        result = take_item(&e);
        if (result)
            return result;
    }
    return e.mentions ? 0 : fail(error, -EINVAL, "the host list is empty");
}

/* A name, around the number that may go in brackets. */
struct split {
    const char *name, *suffix;
    int prefix, digits; /* no digits: it has no such number */
    unsigned number;
};

/* At the number that has `skipped` others after it. A port is none. */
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
    int order = strncmp(a->name, b->name, (size_t)MIN(a->prefix, b->prefix));

    order = order ? order : a->prefix - b->prefix;
    order = order ? order : !b->digits - !a->digits;
    return order ? order : strcmp(a->suffix, b->suffix);
}

static int compare_splits(const void *left, const void *right)
{
    const struct split *a = left, *b = right;
    int order = compare_groups(a, b);

    order = order ? order : a->digits - b->digits;
    return order ? order : (int)a->number - (int)b->number;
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
        bool goes_on, opens;
        size_t length;

        next = range_end(first, end);
        goes_on = next < end && !compare_groups(first, next);
        opens = !inside && (goes_on || next > first + 1);
        if (first->digits)
            snprintf(range, sizeof(range), next > first + 1 ? "%0*u-%0*u" : "%0*u", first->digits,
                     first->number, first->digits, next[-1].number);
        length = (size_t)snprintf(out + used, size - used, "%s%.*s%s%s%s%s", used ? "," : "",
                                  inside ? 0 : first->prefix, first->name, opens ? "[" : "", range,
                                  inside || opens ? "]" : "", first->suffix);
        if (used + length + (next < end ? MORE_BYTES : 1) > size)
            break;
        whole = used + length;
        used = whole - (goes_on ? 1 + strlen(first->suffix) : 0);
        inside = goes_on;
    }
    if (first < end && inside)
        snprintf(out + used, size - used, "]%s", first->suffix);
    if (first < end)
        snprintf(out + whole, size - whole, whole ? " and %zu more" : "%zu host(s)",
                 (size_t)(end - first));
    return (size_t)(end - first);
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
    size_t least = SIZE_MAX;
    int best = 0;

    if (!splits) {
        snprintf(out, size, "%zu host(s)", count);
        return out;
    }
    for (int skipped = 0; skipped < FOLDED_NUMBERS; skipped++) {
        size_t cost = fold_at(out, size, names, count, splits, skipped) * size;

        cost += strlen(out);
        best = cost < least ? skipped : best;
        least = MIN(least, cost);
    }
    fold_at(out, size, names, count, splits, best);
    free(splits);
    return out;
}
