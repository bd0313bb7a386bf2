/*
 * Fuzzes the verdict with ClickHouse's replies, and the inserter with the spool's batches. The
 * linker replaces clickhouse_query(), so that each query gets the next piece of the input.
 */
#include "plugin/clickhouse/fleet.h"
#include "plugin/clickhouse/inserter.h"
#include "plugin/clickhouse/rows.h"
#include "tests/fuzz/fuzz.h"

#include <stdio.h>

#define SEEDED_RANKS 2 /* that have rows */
#define STEPS 8
#define STEP_NS (100 * MS_NS)

static struct input replies;

typeof(clickhouse_query) __wrap_clickhouse_query;

int __wrap_clickhouse_query(struct clickhouse *server, const struct clickhouse_query *query,
                            struct buffer *reply, error_text *error)
{
    struct input piece = take_piece(&replies);

    REQUIRE(strlen(query->sql));
    if (!reply)
        return 0;
    buffer_free(reply);
    *reply = (struct buffer){copy_text(piece), piece.size, piece.size + 1};
    return 0;
}

static void on_line(void *context, const char *line)
{
    REQUIRE(!strchr(line, '\033'));
}

static void judge(void)
{
    struct verdict verdict;

    if (!fleet_judge(&verdict, NULL, &(struct fleet_request){.job = "job"}, NULL))
        verdict_each_line(&verdict, on_line, NULL);
    verdict_free(&verdict);
}

/* The batch is compressed here, or gzip's checksum would reject every mutation. */
static void insert_batch(unsigned table, struct input batch)
{
    const struct buffer rows = {(void *)batch.data, batch.size, batch.size};
    struct buffer packed = {0};
    struct inserter *inserter;
    struct spool *spool;
    error_text path, refusal, error;

    REQUIRE(gzip_pack(&packed, &rows));
    for (unsigned serial = 0; serial < 2; serial++) {
        error_format(&path, "spool/%016u-%u-1-%zu.rows", serial, table, batch.size);
        write_file(path.text, (struct input){packed.data, packed.size});
    }
    REQUIRE(!spool_open(&spool, "spool", MIB, -1, NULL));
    inserter = inserter_new(NULL, spool, "fuzz", 0);
    REQUIRE(inserter);
    inserter_flush(inserter, &refusal, &error);
    free(inserter);
    spool_free(spool, &(struct spool_counts){0});
    remove_tree("spool");
    buffer_free(&packed);
}

static void run(struct input input)
{
    unsigned choice = (unsigned)take_number(&input, 1);

    replies = input;
    if (choice < TABLE_COUNT)
        insert_batch(choice, take_piece(&replies));
    else
        judge();
}

/* Each letter is a column, and takes one argument: 4 bytes, 8, a double, or a text. */
static void seed_row(const char *columns, ...)
{
    va_list values;

    va_start(values, columns);
    for (; *columns; columns++) {
        const char *text = *columns == 't' ? va_arg(values, const char *) : NULL;

        if (text)
            seed_text("%c%s", (int)strlen(text), text);
        else if (*columns == 'd')
            seed_bytes(&(double){va_arg(values, double)}, sizeof(double));
        else
            seed_number(*columns == '4' ? va_arg(values, unsigned) : va_arg(values, uint64_t),
                        (size_t)(*columns - '0'));
    }
    va_end(values);
}

static void seed_rows_of(unsigned rank, enum row_table table)
{
    struct rank_steps *rank_steps = rank_steps_new(
        &(struct rankscope_trainer){.host = "h", .job = "job", .rank = rank, .pid = 1});
    struct buffer bytes = {0};

    communicators_add_group(rank_steps, "dp", (const uint32_t[]){0, 1, 8, 4, 6}, 5, "data");
    for (int64_t step = 0; step <= STEPS; step++) {
        struct step_row *row = &rank_steps->tail;

        *row = (struct step_row){
            .number = (uint64_t)step, .start_ns = SEED_NS + step * STEP_NS, .wall_ns = STEP_NS};
        row->shares[SHARE_WORK] = row->shares[rank ? SHARE_GC : SHARE_PEERS] = STEP_NS / 2.0F;
        rank_steps_add_segment(
            rank_steps, row, &(struct segment){.peer = NO_PEER, .count = 1, .wait_ns = 1e6F}, "dp");
        if (table == TABLE_STEPS && step < STEPS)
            rows_put_step(&bytes, rank_steps, row);
    }
    rank_steps_add_contribution(
        rank_steps, &rank_steps->tail,
        &(struct contribution){&(struct contributor){.tid = 9}, 1e6F, CONTRIBUTION_HELD_CPU, 1});
    rank_steps_set_communicator(rank_steps, "dp", &(struct communicator){.current.is_open = true},
                                true);
    if (table == TABLE_STANDSTILLS)
        rows_put_standstill(&bytes, rank_steps);
    seed_bytes(bytes.data, bytes.size);
    buffer_free(&bytes);
    rank_steps_free(rank_steps);
}

static void seed_replies(unsigned ranks)
{
    const int64_t last_ns = SEED_NS + (STEPS - 1) * STEP_NS;

    seed_number(TABLE_COUNT, 1);
    seed_row("4444t48", 0, 0, 0, 1, "h", ranks, last_ns);
    seed_text(PIECE_END);
    for (int64_t step = STEPS; step--;)
        seed_row("888", step, SEED_NS + step * STEP_NS, STEP_NS);
    seed_text(PIECE_END);
    for (unsigned rank = 0; rank < ranks; rank++)
        seed_row("444t4888", rank, 1, 0, "h", ranks, last_ns, SEED_NS, (int64_t)STEPS - 1);
    seed_text(PIECE_END);
    seed_row("444t48t888", 1, 1, 0, "h", ranks, last_ns + 1, "gc", (int64_t)STEPS, STEP_NS,
             STEP_NS);
    seed_text(PIECE_END);
    seed_row("88", (int64_t)0, SEED_NS);
    seed_text(PIECE_END);
    seed_row("8888dd4dd4", (int64_t)1, (int64_t)ranks, (int64_t)1, (int64_t)0, 7e7, 1e8, 1, 2e7,
             5e7, 1);
    seed_text(PIECE_END);
    if (ranks > MAX_WHOLE_JOB) {
        seed_row("4dd", 1, 5e7, 1e7);
        seed_text(PIECE_END);
        for (unsigned rank = 0; rank < SEEDED_RANKS; rank++)
            seed_rows_of(rank, TABLE_STEPS);
        seed_text(PIECE_END);
    }
    for (unsigned rank = 0; rank < SEEDED_RANKS; rank++)
        seed_rows_of(rank, TABLE_STEPS);
    seed_text(PIECE_END);
    seed_rows_of(1, TABLE_STANDSTILLS);
    seed_end();
}

static void make_seeds(void)
{
    const struct row_key header = {.size = 3, .version = HEADER_VERSION}, key = {.size = 4};

    seed_replies(SEEDED_RANKS);
    seed_replies(MAX_WHOLE_JOB + 1);
    seed_number(TABLE_STEPS, 1);
    seed_bytes(&header, sizeof(header));
    seed_text("job");
    seed_bytes(&key, sizeof(key));
    seed_text("\3job" PIECE_END);
    seed_bytes(&key, sizeof(key));
    seed_end();
}

const struct target clickhouse_target = {"clickhouse", run, make_seeds};
