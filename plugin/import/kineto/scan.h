/*
 * Finds the tokens of JSON text without copying or converting them. Kineto prints its JSON by hand,
 * with control characters, stray bytes and bare words, which a validating parser stops at.
 */
#pragma once

#include "proto/record/activity.h"

#include <string.h>

/* A cursor in the text, or one value as it was written. All zeros is an absent value. */
struct scan {
    const char *at, *end;
};

/* Skips white space, and returns the next byte, or -1 at the end. */
static inline int scan_peek(struct scan *scan)
{
    while (scan->at < scan->end && *scan->at && (unsigned char)*scan->at <= ' ')
        scan->at++;
    return scan->at < scan->end ? (unsigned char)*scan->at : -1;
}

/* Whether `byte` is next. If so, it is consumed. */
static inline bool scan_take(struct scan *scan, char byte)
{
    if (scan_peek(scan) != byte)
        return false;
    scan->at++;
    return true;
}

/* Scans a value, without a string's quotes. On a syntax error, stops there and returns false. */
bool scan_value(struct scan *scan, struct scan *value);
/* Inside an object: 1 with a key, and the scan at its value; 0 past the end; else -EBADMSG. */
int scan_key(struct scan *scan, struct scan *key);
/* Whether item `index` of an array is next, and is an object. */
bool scan_array_object(struct scan *array, size_t index, struct scan *object);
struct scan scan_member(struct scan object, const char *name);

static inline bool scan_is(struct scan value, const char *text)
{
    return (size_t)(value.end - value.at) == strlen(text) && value.at &&
           !memcmp(value.at, text, strlen(text));
}

/* Parses `value` times 10^decimals, truncated. False if it is no number, or reaches 2^64. */
bool scan_number(struct scan value, int decimals, __int128 *number);
/* The value as an integer, or `otherwise` if it is not a number or is negative. */
uint64_t scan_unsigned(struct scan value, uint64_t otherwise);
/* The value as nanoseconds, capped at MAX_TIME_NS; 0 if it is not a number or is negative. */
int64_t scan_time_ns(struct scan value);
/* Parses a list of ranks, such as [0, 2]. Returns their number, or 0 if it is no such list. */
uint32_t scan_ranks(struct scan list, uint32_t ranks[MAX_GROUP_RANKS]);
/* Undoes the escapes, and cuts the text to fit. The bytes need not be UTF-8. */
char *scan_text(struct scan value, char *out, size_t size);
