/* Comparison by several keys, for qsort(). */
#pragma once

#include "proto/util/base.h"

/* The first of the comparisons that is not 0. All are evaluated, so it is not for hot paths. */
#define ORDER_BY(...) first_nonzero((const int[]){__VA_ARGS__}, COUNT_OF(((int[]){__VA_ARGS__})))

static inline int first_nonzero(const int *orders, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (orders[i])
            return orders[i];
    return 0;
}
