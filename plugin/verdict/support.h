/* What the verdict's stages share with the code that gives them rows: notes, words and numbers. */
#pragma once

#include "plugin/verdict/verdict.h"
#include "proto/util/text.h"

struct share_words {
    enum cause cause;
    bool is_noisy; /* a healthy job has much of it, and it varies with the machine's speed */
    const char *verb, *rest; /* around a time: "waited", "for a CPU" */
    /* So much of a step, and so long, is a fault even where every rank has always had it. */
    double limit_share, limit_ms; /* 0: never */
};

extern const struct share_words share_words[SHARE_COUNT];

/* The verdict owns each text. When out of memory these set `is_out_of_memory`, and give "". */
const char *verdict_printf(struct verdict *verdict, const char *format, ...) PRINTF_LIKE(2, 3);
void verdict_add_note(struct verdict *verdict, const struct judged_job *job, const char *text);
#define verdict_note(verdict, job, ...)                                                            \
    verdict_add_note(verdict, job, verdict_printf(verdict, __VA_ARGS__))
void verdict_append(struct verdict *verdict, struct buffer *buffer, const void *item, size_t size);
/* "0-3, 8", from sorted uint32_t, cut short with "..." if it is long. */
error_text text_of_ranks(const struct buffer *ranks);

/* The lower one, of an even number. Reorders the values. */
double median_of(double *values, size_t count);

/* Steps in a damaged or forged trace may overlap, and add up to more than a time can hold. */
static inline int64_t whole_ns(double ns)
{
    if (ns >= (double)MAX_TIME_NS)
        return MAX_TIME_NS;
    return ns > -(double)MAX_TIME_NS ? (int64_t)ns : 0;
}

#define TIME(ns) text_of_duration(whole_ns((double)(ns))).text

static inline double row_busy_ns(const struct step_row *row)
{
    return (double)row->wall_ns - row->shares[SHARE_PEERS];
}
