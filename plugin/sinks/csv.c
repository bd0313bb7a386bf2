/* CSV by RFC 4180: a row for each record, and a column for each field that any kind has. */
#include "plugin/sinks/fields.h"
#include "plugin/sinks/sink.h"
#include "proto/util/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NINETEEN_DIGITS UINT64_C(1000000000000000000)
#define MAX_DIGITS 20
#define MAX_COLUMNS (KIND_COUNT * MAX_FIELDS)

/* One of a kind's fields, after the columns that the kind lacks. A NULL field ends the list. */
struct cell {
    const struct field *field;
    size_t blanks_before;
};

struct csv {
    FILE *out;
    bool is_terminal;
    const char *labels[MAX_COLUMNS];
    size_t column_count;
    struct cell cells[KIND_COUNT][MAX_FIELDS + 1];
    int64_t first_ns;
    time_t second; /* the one that is cached in `date` */
    char date[32];
    size_t date_length;
    char digit_pairs[100][2];
    /* Our own buffer: cells are short, and a stdio call for each would dominate the export. */
    size_t size;
    char rows[64 * KIB];
};

static void add_column(struct csv *csv, const char *label)
{
    for (size_t column = 0; column < csv->column_count; column++)
        if (!strcmp(csv->labels[column], label))
            return;
    csv->labels[csv->column_count++] = label;
}

static void lay_out_cells(struct csv *csv, uint32_t kind)
{
    struct cell *cell = csv->cells[kind];

    for (size_t column = 0; column < csv->column_count; column++) {
        FIELD_EACH(field, kind)
            if (!strcmp(field->label, csv->labels[column]))
                cell->field = field;
        if (cell->field)
            cell++;
        else
            cell->blanks_before++;
    }
}

static int open_csv(const struct sink_setup *setup, void **sink)
{
    struct csv *csv = calloc(1, sizeof(*csv));

    if (!csv)
        return -ENOMEM;
    *sink = csv;
    csv->out = setup->out;
    csv->is_terminal = isatty(fileno(csv->out));
    add_column(csv, "name");
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        FIELD_EACH(field, kind)
            add_column(csv, field->label);
    for (uint32_t kind = 1; kind < KIND_COUNT; kind++)
        lay_out_cells(csv, kind);
    for (int pair = 0; pair < 100; pair++) {
        csv->digit_pairs[pair][0] = (char)('0' + pair / 10);
        csv->digit_pairs[pair][1] = (char)('0' + pair % 10);
    }
    /*
     * Without the byte order mark, Excel assumes a legacy encoding. A reader that does not know the
     * mark garbles the first label, so the first column is startUtc, which only repeats startNs.
     */
    fputs(BYTE_ORDER_MARK "startUtc,kind,host,job,attempt,rank,startNs,endNs,durationNs,unfinished",
          csv->out);
    for (size_t column = 0; column < csv->column_count; column++)
        fprintf(csv->out, ",%s", csv->labels[column]);
    fputs("\r\n", csv->out);
    return 0;
}

/*
 * The caller puts an apostrophe before such text, to stop CSV injection. Text that already starts
 * with an apostrophe gets one too, so that a reader can undo the change.
 */
static bool looks_like_formula(const char *text)
{
    if (isalnum((unsigned char)*text))
        return false;
    const char *first = text + strspn(text, " ");
    return *text == '\'' || (*first && strchr("=+-@\t\r\n", *first));
}

static void flush_rows(struct csv *csv)
{
    fwrite_unlocked(csv->rows, 1, csv->size, csv->out);
    csv->size = 0;
}

/* Returns room for `size` bytes, which must fit in `rows`. The caller adds them to `csv->size`. */
static char *reserve(struct csv *csv, size_t size)
{
    if (sizeof(csv->rows) - csv->size < size)
        flush_rows(csv);
    return csv->rows + csv->size;
}

static void put_bytes(struct csv *csv, const char *bytes, size_t size)
{
    if (size > sizeof(csv->rows)) {
        flush_rows(csv);
        fwrite_unlocked(bytes, 1, size, csv->out);
        return;
    }
    memcpy(reserve(csv, size), bytes, size);
    csv->size += size;
}

static void put_byte(struct csv *csv, char byte)
{
    *reserve(csv, 1) = byte;
    csv->size++;
}

static void put_text(struct csv *csv, const char *text)
{
    /* In some locales, a spreadsheet splits at semicolons. */
    size_t plain = strcspn(text, ",\"\r\n\t;");
    bool is_quoted = text[plain];
    char printable[4096];

    if (csv->is_terminal) {
        text = text_printable(printable, sizeof(printable), text);
        plain = strlen(text);
    }
    put_byte(csv, ',');
    if (is_quoted)
        put_byte(csv, '"');
    if (looks_like_formula(text))
        put_byte(csv, '\'');
    if (!is_quoted) {
        put_bytes(csv, text, plain);
        return;
    }
    for (; *text; text++) {
        if (*text == '"')
            put_byte(csv, '"');
        put_byte(csv, *text);
    }
    put_byte(csv, '"');
}

/* Writes the last `count` digits, two at a time. */
static void put_digits(struct csv *csv, uint64_t value, size_t count)
{
    char *digits = reserve(csv, count);

    csv->size += count;
    for (; count >= 2; count -= 2, value /= 100)
        memcpy(digits + count - 2, csv->digit_pairs[value % 100], 2);
    if (count)
        *digits = (char)('0' + value % 10);
}

static void put_number(struct csv *csv, uint64_t value)
{
    /* Counts digits from 1 or from 19, since most values are short or are Unix times. */
    size_t count = value < NINETEEN_DIGITS ? 1 : 19;

    for (uint64_t limit = count == 1 ? 10 : 10 * NINETEEN_DIGITS;
         value >= limit && count < MAX_DIGITS; limit *= 10)
        count++;
    put_byte(csv, ',');
    put_digits(csv, value, count);
}

/* The date is for spreadsheets, which round startNs and cannot show it as a time. */
static void put_date(struct csv *csv, int64_t at_ns)
{
    time_t second = at_ns / SECOND_NS;
    struct tm parts;

    if (second != csv->second || !csv->date_length)
        csv->date_length =
            strftime(csv->date, sizeof(csv->date), "%FT%T.", gmtime_r(&second, &parts));
    csv->second = second;
    put_bytes(csv, csv->date, csv->date_length);
    put_digits(csv, (uint64_t)(at_ns % SECOND_NS), 9);
    put_byte(csv, 'Z');
}

static void put_span(struct csv *csv, int64_t start_ns, int64_t end_ns, bool unfinished)
{
    put_number(csv, (uint64_t)start_ns);
    put_number(csv, (uint64_t)end_ns);
    put_number(csv, (uint64_t)(end_ns - start_ns));
    put_text(csv, unfinished ? "true" : "false");
}

static int put_field(struct csv *csv, const activity_t *activity, const struct field *field)
{
    if (field_is_left_out(activity, field)) {
        put_byte(csv, ',');
    } else if (field_as_text(activity, field)) {
        put_text(csv, field_as_text(activity, field));
    } else if (field_is_list(field)) {
        char *list = field_list_to_json(activity, field);

        if (!list)
            return -ENOMEM;
        put_text(csv, list);
        free(list);
    } else if (field->type == FIELD_BOOL) {
        put_text(csv, field_number(activity, field) ? "true" : "false");
    } else {
        put_number(csv, field_number(activity, field));
    }
    return 0;
}

static void put_blanks(struct csv *csv, size_t count)
{
    if (count)
        memset(reserve(csv, count), ',', count);
    csv->size += count;
}

static void end_row(struct csv *csv)
{
    put_bytes(csv, "\r\n", 2);
    if (csv->is_terminal)
        flush_rows(csv);
}

static int write_csv(void *context, const struct rankscope_trainer *trainer,
                     const activity_t *activity)
{
    struct csv *csv = context;
    const struct cell *cell = csv->cells[activity->kind];
    int result = 0;

    csv->first_ns = csv->first_ns ? MIN(csv->first_ns, activity->start_ns) : activity->start_ns;
    put_date(csv, activity->start_ns);
    put_text(csv, kind_name(activity->kind));
    put_text(csv, trainer->host);
    put_text(csv, trainer->job);
    put_number(csv, trainer->attempt);
    put_number(csv, trainer->rank);
    put_span(csv, activity->start_ns, activity->end_ns, activity->unfinished);
    for (; !result && cell->field; cell++) {
        put_blanks(csv, cell->blanks_before);
        result = put_field(csv, activity, cell->field);
    }
    put_blanks(csv, cell->blanks_before);
    end_row(csv);
    return result;
}

/* A note gets times, because one empty cell would make pandas read a time column as doubles. */
static int note_csv(void *context, const char *text)
{
    struct csv *csv = context;

    put_date(csv, csv->first_ns);
    put_text(csv, "Note");
    put_blanks(csv, 4); /* host, job, attempt and rank */
    put_span(csv, csv->first_ns, csv->first_ns, false);
    put_text(csv, text); /* in the name column */
    put_blanks(csv, csv->column_count - 1);
    end_row(csv);
    return 0;
}

static int close_csv(void *csv)
{
    flush_rows(csv);
    free(csv);
    return 0;
}

const struct sink_format csv_format = {
    .name = "csv",
    .extension = "csv",
    .open = open_csv,
    .write = write_csv,
    .note = note_csv,
    .close = close_csv,
};
