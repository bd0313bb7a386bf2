/* What the fuzz targets share. libfuzzer.c and replay_test.c each drive them all. */
#pragma once

#include "tests/support/check.h"

/* Ends each piece of an input that has several. */
#define PIECE_END "\n~~\n"
/* When the seeds take place. */
#define SEED_NS INT64_C(1700000000000000000)

/* What is left of an input. Past its end it reads as zeros. */
struct input {
    const uint8_t *data;
    size_t size;
};

struct target {
    const char *name;
    /* Fails by aborting. It touches nothing but its own processes and the files in its folder. */
    void (*run)(struct input input);
    /* Builds sound inputs with the seed_ functions. */
    void (*make_seeds)(void);
};

extern const struct target decoders_target, capture_target, ring_target, requests_target,
    replies_target, dyno_target, fabric_target, trace_target, kineto_target, text_target,
    clickhouse_target, python_target;
/* Ends with NULL. */
extern const struct target *const targets[];

#define REQUIRE(condition) ((condition) ? (void)0 : give_up(#condition, __FILE__, __LINE__))
_Noreturn void give_up(const char *condition, const char *file, int line);

uint64_t take_number(struct input *input, size_t bytes);
struct input take_bytes(struct input *input, size_t size);
struct input take_piece(struct input *input);
/* A copy of just that size, so that ASan sees a read past it. The second adds a NUL. Free both. */
void *copy_bytes(struct input input);
char *copy_text(struct input input);

/* Calls the target's make_seeds, and gives each seed to `take`. */
void each_seed(const struct target *target, void (*take)(const struct target *, struct input));
void seed_bytes(const void *data, size_t size);
void seed_number(uint64_t value, size_t bytes);
void seed_text(const char *format, ...) PRINTF_LIKE(1, 2);
void seed_end(void);

/* Makes a folder in $TMPDIR and enters it; and leaves and removes it. */
void enter_folder(void);
void leave_folder(void);
const char *folder_path(void);
/* Makes the folders that lead to it too. */
void write_file(const char *path, struct input content);
void remove_tree(const char *path);

/* An activity_sink. Checks what every source promises, and adds the record to a uint64_t hash. */
void check_record(void *hash, const activity_t *record);
/* For callbacks whose text only has to be readable. */
void check_note(void *context, const char *text);
