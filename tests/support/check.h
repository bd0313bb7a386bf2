/* cmocka, and what the C tests share: a list of records, and seeded random ones. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* Both we and cmocka have a fail(); the tests need neither. */
#undef fail
#include <cmocka.h>

/* All zeros is empty. It owns copies of its records' text. */
struct records {
    struct buffer list;
    struct arena arena;
};

/* An activity_sink. */
void records_add(void *records, const activity_t *activity);
/* A rankscope_activity_fn. */
int records_visit(void *records, const struct rankscope_trainer *trainer,
                  const activity_t *activity);
void records_free(struct records *records);
/* Of one kind; of all with 0. */
size_t records_count(const struct records *records, uint32_t kind);
const activity_t *records_at(const struct records *records, uint32_t kind, size_t index);
uint64_t records_lost(const struct records *records);

void assert_same_record(const activity_t *a, const activity_t *b);
void assert_same_records(const struct records *a, const struct records *b);

uint64_t next_random(uint64_t *seed);
/* Of any kind, with every field set. Its holders are valid until the next call. */
activity_t random_record(uint64_t *seed);
