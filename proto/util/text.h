/* Makes untrusted text safe to store and to show, and parses and formats quantities with units. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

#define TEXT_REPAIRED_SIZE(length) (3 * (length) + 1)

/* Copies as many whole characters as fit. Each byte that is not UTF-8 becomes U+FFFD. */
char *text_repair(char *out, size_t size, const char *text);
/* Like text_repair(), but for a terminal: control characters and stray bytes become \xNN. */
char *text_printable(char *out, size_t size, const char *text);
/* The size of the UTF-8 byte order mark that begins the text, or 0 if there is none. */
size_t byte_order_mark_size(const void *text, size_t size);

/* Whether the whole text is such a quantity; if so, its value. */
bool text_to_number(const char *text, uint64_t max, uint64_t *value);
bool text_to_duration(const char *text, int64_t *ns); /* "1.5s": ns, us, ms, s, m, h */
bool text_to_size(const char *text, uint64_t *bytes); /* "64MiB": B, K, M, G, all binary */

struct short_text {
    char text[32];
};

/* Three significant digits and a unit, such as "12.5 ms". */
struct short_text text_of_duration(int64_t ns);
struct short_text text_of_size(uint64_t bytes);
