/* Inputs, seeds, the targets' folder, and the checks on a record. */
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

const struct target *const targets[] = {&decoders_target,
                                        &capture_target,
                                        &ring_target,
                                        &requests_target,
                                        &dyno_target,
                                        &fabric_target,
                                        &trace_target,
                                        &kineto_target,
                                        &text_target,
                                        &clickhouse_target,
                                        &replies_target,
                                        &python_target,
                                        NULL};

void give_up(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: not so: %s\n", file, line, condition);
    abort();
}

struct input take_bytes(struct input *input, size_t size)
{
    struct input taken = {input->data, MIN(size, input->size)};

    input->data += taken.size;
    input->size -= taken.size;
    return taken;
}

uint64_t take_number(struct input *input, size_t bytes)
{
    struct input taken = take_bytes(input, bytes);
    uint64_t value = 0;

    memcpy(&value, taken.data, taken.size);
    return value;
}

struct input take_piece(struct input *input)
{
    const uint8_t *end = memmem(input->data, input->size, PIECE_END, strlen(PIECE_END));
    struct input piece = take_bytes(input, end ? (size_t)(end - input->data) : input->size);

    take_bytes(input, strlen(PIECE_END));
    return piece;
}

void *copy_bytes(struct input input)
{
    return memcpy(malloc(MAX(input.size, 1)), input.data, input.size);
}

char *copy_text(struct input input)
{
    return memcpy(calloc(1, input.size + 1), input.data, input.size);
}

static struct {
    const struct target *target;
    void (*take)(const struct target *, struct input);
    struct buffer bytes;
} seeding;

void each_seed(const struct target *target, void (*take)(const struct target *, struct input))
{
    seeding.target = target;
    seeding.take = take;
    target->make_seeds();
    buffer_free(&seeding.bytes);
}

void seed_bytes(const void *data, size_t size)
{
    REQUIRE(!size || buffer_append(&seeding.bytes, data, size));
}

void seed_number(uint64_t value, size_t bytes)
{
    seed_bytes(&value, bytes);
}

void seed_text(const char *format, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, format);
    REQUIRE(vasprintf(&text, format, arguments) >= 0);
    va_end(arguments);
    seed_bytes(text, strlen(text));
    free(text);
}

void seed_end(void)
{
    seeding.take(seeding.target, (struct input){seeding.bytes.data, seeding.bytes.size});
    seeding.bytes.size = 0;
}

static char folder[PATH_MAX];

void enter_folder(void)
{
    const char *above = getenv("TMPDIR");

    /* It will hold sockets, whose paths are short. */
    if (!above || *above != '/' || strlen(above) > 48)
        above = "/tmp";
    snprintf(folder, sizeof(folder), "%s/fuzz-XXXXXX", above);
    REQUIRE(mkdtemp(folder) && !chdir(folder) && !setenv("TMPDIR", folder, 1));
}

void leave_folder(void)
{
    REQUIRE(!chdir("/"));
    remove_tree(folder);
}

const char *folder_path(void)
{
    return folder;
}

void write_file(const char *path, struct input content)
{
    int fd;

    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        char *above = strndup(path, (size_t)(slash - path));

        mkdir(above, 0700);
        free(above);
    }
    fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && write(fd, content.data, content.size) == (ssize_t)content.size);
    close(fd);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    return remove(path);
}

void remove_tree(const char *path)
{
    nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void mix(uint64_t *hash, uint64_t value)
{
    *hash = (*hash ^ value) * UINT64_C(0x9e3779b97f4a7c15) + 1;
}

static uint64_t hash_of(const char *text)
{
    return crc32(0, (const uint8_t *)text, (unsigned)strlen(text));
}

void check_record(void *hash, const activity_t *record)
{
    const struct kind *kind = &activity_kinds[record->kind];

    REQUIRE(record->kind && record->kind < KIND_COUNT && record->holder_count <= MAX_HOLDERS);
    REQUIRE(record->start_ns >= 0 && record->start_ns <= record->end_ns);
    REQUIRE(record->end_ns <= MAX_TIME_NS);
    mix(hash, record->kind * 2 + record->unfinished);
    mix(hash, (uint64_t)record->start_ns);
    mix(hash, (uint64_t)record->end_ns);
    for (const struct field *field = kind->fields; field < kind->fields + kind->field_count;
         field++)
        if (field->type == FIELD_TEXT)
            mix(hash, hash_of(field_text(record, field)));
        else if (!field_is_list(field))
            mix(hash, field_number(record, field));
    REQUIRE(record->rank_count <= MAX_GROUP_RANKS);
    for (size_t i = 0; i < record->rank_count; i++)
        mix(hash, record->ranks[i]);
    for (size_t i = 0; i < record->holder_count; i++)
        mix(hash, hash_of(record->holders[i].comm) + record->holders[i].held_ns);
}

void check_note(void *context, const char *text)
{
    REQUIRE(strlen(text) > 0);
}
