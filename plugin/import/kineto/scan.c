/* Scans JSON values in place, and converts their numbers and strings on request. */
#include "plugin/import/kineto/scan.h"

#include <stdlib.h>

#define MAX_DEPTH 64
#define REPLACEMENT_CHARACTER 0xfffd

/* The scan is at the opening quote. */
static bool scan_string(struct scan *scan, struct scan *value)
{
    const char *first = scan->at + 1, *quote = first;

    for (; (quote = memchr(quote, '"', (size_t)(scan->end - quote))); quote++) {
        const char *escapes = quote;

        while (escapes > first && escapes[-1] == '\\')
            escapes--;
        if ((quote - escapes) % 2 == 0) {
            *value = (struct scan){first, quote};
            scan->at = quote + 1;
            return true;
        }
    }
    scan->at = scan->end;
    return false;
}

/* Skips an object or an array. It checks just enough to stop soon after a syntax error. */
static bool scan_nested(struct scan *scan)
{
    char closers[MAX_DEPTH];
    size_t depth = 0;
    struct scan text;

    do {
        int byte = scan_peek(scan);

        if (byte == '"') {
            byte = scan_string(scan, &text) ? scan_peek(scan) : -1;
            if (byte <= 0 || !strchr(",:]}", byte))
                return false;
            continue;
        }
        if (byte == '{' || byte == '[') {
            if (depth == MAX_DEPTH)
                return false;
            closers[depth++] = byte == '{' ? '}' : ']';
        }
        if (byte <= 0 || !depth)
            return false;
        if (byte == ':' && closers[depth - 1] != '}')
            return false;
        bool closes = byte == '}' || byte == ']';
        if (closes && closers[--depth] != byte)
            return false;
        scan->at++;
    } while (depth);
    return true;
}

static bool is_in_word(char byte)
{
    return (byte >= '0' && byte <= '9') || byte == '.' || byte == '-' || byte == '+' ||
           ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

bool scan_value(struct scan *scan, struct scan *value)
{
    int byte = scan_peek(scan);
    const char *first = scan->at;

    if (byte == '"')
        return scan_string(scan, value);
    if (byte != '{' && byte != '[') {
        while (scan->at < scan->end && is_in_word(*scan->at))
            scan->at++;
    } else if (!scan_nested(scan)) {
        return false;
    }
    *value = (struct scan){first, scan->at};
    return true;
}

int scan_key(struct scan *scan, struct scan *key)
{
    while (scan_take(scan, ','))
        continue;
    if (scan_take(scan, '}'))
        return 0;
    if (scan_peek(scan) != '"' || !scan_string(scan, key))
        return -EBADMSG;
    return scan_take(scan, ':') ? 1 : -EBADMSG;
}

bool scan_array_object(struct scan *array, size_t index, struct scan *object)
{
    if (!scan_take(array, index ? ',' : '['))
        return false;
    return scan_peek(array) == '{' && scan_value(array, object);
}

struct scan scan_member(struct scan object, const char *name)
{
    struct scan key, value;

    if (scan_take(&object, '{'))
        while (scan_key(&object, &key) > 0 && scan_value(&object, &value))
            if (scan_is(key, name))
                return value;
    return (struct scan){0};
}

/* Whether what follows a number's digits is nothing or an exponent, which is added to `shift`. */
static bool add_exponent(struct scan rest, int64_t *shift)
{
    int64_t exponent = 0;

    if (!scan_take(&rest, 'e') && !scan_take(&rest, 'E'))
        return rest.at == rest.end;
    bool is_negative = !scan_take(&rest, '+') && scan_take(&rest, '-');
    if (rest.at == rest.end || rest.end - rest.at > 3)
        return false;
    for (; rest.at < rest.end && *rest.at >= '0' && *rest.at <= '9'; rest.at++)
        exponent = exponent * 10 + (*rest.at - '0');
    *shift += is_negative ? -exponent : exponent;
    return rest.at == rest.end;
}

/* Avoids strtod(): a double holds a Unix time in microseconds only to the nearest 250 ns. */
bool scan_number(struct scan value, int decimals, __int128 *number)
{
    const __int128 limit = (__int128)UINT64_MAX;
    bool is_negative = scan_take(&value, '-'), in_fraction = false;
    const char *first = value.at;
    __int128 digits = 0;
    int64_t shift = decimals;

    for (; value.at < value.end; value.at++) {
        if (*value.at == '.' && !in_fraction) {
            in_fraction = true;
        } else if (*value.at < '0' || *value.at > '9') {
            break;
        } else if (digits <= limit) {
            digits = digits * 10 + (*value.at - '0');
            shift -= in_fraction;
        } else {
            shift += !in_fraction;
        }
    }
    if (value.at == first || !add_exponent(value, &shift))
        return false;
    for (; shift < 0 && digits; shift++)
        digits /= 10;
    for (; shift > 0 && digits && digits <= limit; shift--)
        digits *= 10;
    *number = is_negative ? -digits : digits;
    return digits <= limit;
}

uint64_t scan_unsigned(struct scan value, uint64_t otherwise)
{
    __int128 number;

    return scan_number(value, 0, &number) && number >= 0 ? (uint64_t)number : otherwise;
}

int64_t scan_time_ns(struct scan value)
{
    uint64_t ns = scan_unsigned(value, 0);

    return (int64_t)MIN(ns, MAX_TIME_NS);
}

uint32_t scan_ranks(struct scan list, uint32_t ranks[MAX_GROUP_RANKS])
{
    uint32_t count = 0;
    struct scan item;

    while (count < MAX_GROUP_RANKS && scan_take(&list, count ? ',' : '[')) {
        uint64_t rank = scan_value(&list, &item) ? scan_unsigned(item, UINT64_MAX) : UINT64_MAX;

        if (rank > UINT32_MAX)
            return 0;
        ranks[count++] = (uint32_t)rank;
    }
    return scan_take(&list, ']') ? count : 0;
}

static bool scan_code_unit(struct scan *scan, uint32_t *unit)
{
    char digits[5] = "";

    if (scan->end - scan->at < 6 || memcmp(scan->at, "\\u", 2) != 0)
        return false;
    memcpy(digits, scan->at + 2, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") != 4)
        return false;
    *unit = (uint32_t)strtoul(digits, NULL, 16);
    scan->at += 6;
    return true;
}

/* Writes an escape as up to four bytes of UTF-8. An escape that JSON lacks is copied unchanged. */
static size_t unescape(struct scan *scan, char *out)
{
    static const char letters[] = "\"\\/bfnrt", bytes[] = "\"\\/\b\f\n\r\t";
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    uint32_t code, low;

    if (!scan_code_unit(scan, &code)) {
        const char *letter = NULL;

        if (++scan->at < scan->end)
            letter = memchr(letters, *scan->at, sizeof(letters) - 1);
        *out = *(letter ? &bytes[letter - letters] : "\\");
        scan->at += letter != NULL;
        return 1;
    }
    /* UTF-16 surrogates are valid only as a high one followed by a low one. */
    struct scan ahead = *scan;
    if (code >> 10 == 0x36 && scan_code_unit(&ahead, &low) && low >> 10 == 0x37) {
        code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
        *scan = ahead;
    } else if (!code || code >> 11 == 0x1b) {
        code = REPLACEMENT_CHARACTER;
    }
    size_t continuations = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = continuations; i; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3f));
    out[0] = (char)(leads[continuations] | code);
    return continuations + 1;
}

char *scan_text(struct scan value, char *out, size_t size)
{
    size_t used = 0;

    while (value.at < value.end && used + 4 < size) {
        if (*value.at == '\\') {
            used += unescape(&value, out + used);
        } else {
            out[used++] = *(*value.at ? value.at : "\xff");
            value.at++;
        }
    }
    out[used] = '\0';
    return out;
}
