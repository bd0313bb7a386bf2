/* What every layer uses: units, clocks, and error messages. */
#pragma once

#include <errno.h>
#include <rankscope/common.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
/* -1, 0 or 1, for a qsort() comparator. */
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))
#define ALWAYS_INLINE inline __attribute__((always_inline))
#define PRINTF_LIKE(string, first) __attribute__((format(printf, string, first)))

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define US_NS INT64_C(1000)
#define MS_NS INT64_C(1000000)
#define SECOND_NS INT64_C(1000000000)
#define YEAR_NS (SECOND_NS * 3600 * 24 * 366)

typedef struct rankscope_error error_text;

/* Writes the message, if `error` is not NULL. */
void error_format(error_text *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Describes a failure and yields `code`, which is evaluated last: save errno first. */
#define fail(error, code, ...) (error_format(error, __VA_ARGS__), (code))
#define fail_memory(error) fail(error, -ENOMEM, "out of memory")

/* Like fail(), for errno: adds its text to the message and returns it, negated. */
int fail_errno(error_text *error, const char *format, ...) PRINTF_LIKE(2, 3);

/* Compares by several keys: the first ORDER() that is not 0. It evaluates all of them. */
#define ORDER_BY(...) first_nonzero((const int[]){__VA_ARGS__}, COUNT_OF(((int[]){__VA_ARGS__})))

static inline int first_nonzero(const int *orders, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (orders[i])
            return orders[i];
    return 0;
}

static inline void close_if_open(int fd)
{
    if (fd >= 0)
        close(fd);
}

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static inline int64_t monotonic_ns(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

/*
 * Copies a caller's struct that starts with its own size into ours, zeroing what the caller's
 * version lacks. NULL gives all zeros. False if the size is not set.
 */
bool options_copy(void *ours, size_t our_size, const void *theirs);
