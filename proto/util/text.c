/* Validates and repairs UTF-8, and converts between text and numbers with units. */
#include "proto/util/text.h"

#include "proto/util/base.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The length of the character at `s`, or 0. mbrtowc would depend on the host daemon's locale. */
static size_t character_length(const unsigned char *s)
{
    size_t length = 2 + (s[0] >= 0xe0) + (s[0] >= 0xf0);

    if (s[0] < 0x80)
        return 1;
    if (s[0] < 0xc2 || s[0] > 0xf4)
        return 0;
    if ((s[0] == 0xe0 && s[1] < 0xa0) || (s[0] == 0xf0 && s[1] < 0x90))
        return 0; /* overlong */
    if ((s[0] == 0xed && s[1] > 0x9f) || (s[0] == 0xf4 && s[1] > 0x8f))
        return 0; /* a surrogate, or past U+10FFFF */
    for (size_t i = 1; i < length; i++)
        if ((s[i] & 0xc0) != 0x80)
            return 0;
    return length;
}

static char *copy_text(char *out, size_t size, const char *text, bool printable)
{
    const unsigned char *s = (const unsigned char *)text;
    size_t used = 0;

    /* Nearly all text is plain ASCII, and the name of every collective passes through here. */
    while (*s >= 0x20 && *s < 0x7f && used + 1 < size)
        out[used++] = (char)*s++;
    while (*s) {
        size_t length = character_length(s);
        bool control = *s < 0x20 || *s == 0x7f || (length == 2 && *s == 0xc2 && s[1] < 0xa0);
        const void *piece = s;
        char escape[5];

        if (printable && (control || !length)) {
            length = (size_t)snprintf(escape, sizeof(escape), "\\x%02x", *s++);
            piece = escape;
        } else if (!length) {
            piece = "\xef\xbf\xbd";
            length = 3;
            s++;
        } else {
            s += length;
        }
        if (used + length >= size)
            break;
        memcpy(out + used, piece, length);
        used += length;
    }
    out[used] = '\0';
    return out;
}

char *text_repair(char *out, size_t size, const char *text)
{
    return copy_text(out, size, text, false);
}

char *text_printable(char *out, size_t size, const char *text)
{
    return copy_text(out, size, text, true);
}

size_t byte_order_mark_size(const void *text, size_t size)
{
    size_t length = strlen(BYTE_ORDER_MARK);

    return size >= length && !memcmp(text, BYTE_ORDER_MARK, length) ? length : 0;
}

bool text_to_number(const char *text, uint64_t max, uint64_t *value)
{
    char *end;

    if (!isdigit((unsigned char)*text))
        return false;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return !errno && !*end && *value <= max;
}

struct unit {
    const char *name;
    uint64_t scale;
};

/* Parses a number and its unit. It avoids strtod(), whose decimal point depends on the locale. */
static bool parse_quantity(const char *text, const struct unit *units, size_t count, uint64_t *out)
{
    unsigned __int128 digits = 0, divisor = 1;
    size_t length = strspn(text, "0123456789.");
    const char *unit = text + length + (text[length] == ' ');
    const char *point = memchr(text, '.', length);

    if (!length || length > 19 || !isdigit((unsigned char)text[length - 1]))
        return false;
    if (point != memrchr(text, '.', length))
        return false;
    for (const char *at = text; at < text + length; at++) {
        digits = at == point ? digits : digits * 10 + (unsigned)(*at - '0');
        divisor *= point && at > point ? 10 : 1;
    }
    for (size_t i = 0; i < count; i++) {
        if (!strcasecmp(unit, units[i].name) || (!digits && !*unit)) {
            digits = digits * units[i].scale / divisor;
            *out = (uint64_t)digits;
            return digits < (uint64_t)1 << 60;
        }
    }
    return false;
}

bool text_to_duration(const char *text, int64_t *ns)
{
    static const struct unit units[] = {
        {"ns", 1},        {"us", US_NS},         {"µs", US_NS},           {"ms", MS_NS},
        {"s", SECOND_NS}, {"m", 60 * SECOND_NS}, {"min", 60 * SECOND_NS}, {"h", 3600 * SECOND_NS},
    };

    return parse_quantity(text, units, COUNT_OF(units), (uint64_t *)ns);
}

bool text_to_size(const char *text, uint64_t *bytes)
{
    static const struct unit units[] = {
        {"", 1},          {"B", 1},          {"K", KIB},         {"KB", KIB},
        {"KiB", KIB},     {"M", MIB},        {"MB", MIB},        {"MiB", MIB},
        {"G", KIB * MIB}, {"GB", KIB * MIB}, {"GiB", KIB * MIB},
    };

    return parse_quantity(text, units, COUNT_OF(units), bytes);
}

static struct short_text format_quantity(double value, double step, const char *const units[4])
{
    struct short_text out;
    size_t unit = 0;

    for (; unit < 3 && value >= step; unit++)
        value /= step;
    snprintf(out.text, sizeof(out.text), "%.*f %s", !unit || value >= 100 ? 0 : 1 + (value < 10),
             value, units[unit]);
    return out;
}

struct short_text text_of_duration(int64_t ns)
{
    return format_quantity((double)ns, 1000, (const char *const[]){"ns", "us", "ms", "s"});
}

struct short_text text_of_size(uint64_t bytes)
{
    return format_quantity((double)bytes, 1024, (const char *const[]){"B", "KiB", "MiB", "GiB"});
}
