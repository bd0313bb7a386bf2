/* MSPTI's activity records. Only the live thread (see live.h) calls these functions. */
#pragma once

#include "proto/util/base.h"

#define MIN_RECORD_BYTES 48

enum kind {
    KIND_MARKER = 1,
    KIND_KERNEL = 2,
    KIND_API = 3,
    KIND_COMMUNICATION = 9,
    KIND_ACL_API = 10,
    KIND_NODE_API = 11,
    KIND_RUNTIME_API = 12,
};

struct mspti_seen {
    uint64_t devices; /* a bit for each device that has had a record */
    uint64_t launches;
    bool has_kernels;
};

void mspti_take_record(const void *record, struct mspti_seen *seen);
/* Records the open markers as unfinished, and numbers collectives from 0 again. */
void mspti_end_records(void);
