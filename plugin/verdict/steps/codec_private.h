/* The fields of steps.proto, which encode.c and decode.c share. layouts.c has the tables. */
#pragma once

#include "plugin/verdict/steps/codec.h"
#include "proto/codec/members.h"

/* The fields that are no plain member of a struct. */
enum {
    STEPS_TRAINER = 1,
    STEPS_VERSION,
    STEPS_PARTS,
    STEPS_CATEGORIES,
    STEPS_CONTRIBUTORS,
    STEPS_COMMUNICATORS,
    STEPS_ROWS,
    STEPS_FINAL_STATE,
    STEPS_FACTS = 17,
};

enum {
    ROW_PARTS = 4,
    ROW_CATEGORIES,
    ROW_CONTRIBUTIONS,
    ROW_SEGMENTS,
};

enum {
    CONTRIBUTOR_NAME = 4,
    CONTRIBUTOR_DOMAIN,
    CONTRIBUTOR_WAIT = 10,
    CONTRIBUTOR_SITE = 19,
};

enum {
    COMMUNICATOR_NAME = 1,
    COMMUNICATOR_MEMBERS = 4,
    COMMUNICATOR_IS_LAST = 6,
    COMMUNICATOR_OPERATIONS = 9,
    COMMUNICATOR_DEPARTURES,
};

enum {
    FINAL_TAIL = 1,
    FINAL_WAIT_CATEGORY = 3,
    FINAL_EXIT = 11,
    FINAL_WORKER_EXIT,
};

/* These two have indexes in place of pointers. */
struct stored_contribution {
    uint32_t contributor, category;
    struct contribution contribution;
};

struct stored_segment {
    uint32_t communicator, peer_plus_one;
    struct segment segment;
};

struct stored_fact {
    char name[96], text[256];
};

/* A "brief" layout has the fields that come without a final state. */
extern const struct layout trainer_layout, rank_layout, row_layout, contribution_layout,
    segment_layout, contributor_layout, brief_contributor_layout, wait_layout, communicator_layout,
    brief_communicator_layout, operation_layout, departure_layout, final_state_layout, exit_layout,
    raised_layout, bad_loss_layout, fact_layout;
