/* Finds record boundaries by checking each record's head, and skips junk between records. */
#include "decoders/ascend/framer.h"

#define STEP_BYTES (16 * KIB)
#define NEED_MORE SIZE_MAX

/* Whether a strictly valid record is at `at`, followed by a valid head with the next counter. */
static bool is_confirmed(const struct format *format, const uint8_t *at, size_t available)
{
    size_t size = available >= HEAD_BYTES ? format->size_of(format, at, true) : 0;

    if (!size || size > available)
        return false;
    if (available - size < HEAD_BYTES)
        return true; /* the stream ends here */
    if (!format->size_of(format, at + size, false))
        return false;
    return !format->counter_of ||
           format->counter_of(at + size) == ((format->counter_of(at) + 1) & 0xf);
}

static bool is_out_of_sync(const struct framer *framer)
{
    return framer->junk_bytes || framer->after_drop;
}

/* How many bytes to skip before a record may begin: 0 if one begins at `at`; or NEED_MORE. */
static size_t junk_at(const struct framer *framer, const uint8_t *at, size_t available, bool idle)
{
    const struct format *format = framer->format;
    bool out_of_sync = is_out_of_sync(framer);
    size_t size = format->size_of(format, at, out_of_sync);

    if (!size)
        return 1;
    if (available < size + (idle ? 0 : HEAD_BYTES))
        return NEED_MORE;
    if (out_of_sync) {
        if (is_confirmed(format, at, available))
            return 0;
    } else if (format->size_of(format, at, true)) {
        if (available < size + HEAD_BYTES || format->size_of(format, at + size, true))
            return 0;
    }

    /* If this record was cut short or has a wrong size, another record begins inside it. */
    if (!idle && available < size + format->max_size + HEAD_BYTES)
        return NEED_MORE;
    for (size_t inside = 1; inside < size; inside++)
        if (is_confirmed(format, at + inside, available - inside))
            return inside;
    return framer->junk_bytes % format->usual_size ? 1 : 0;
}

/* Ends a run of skipped bytes, and returns an estimate of how many records were lost in it. */
static uint64_t end_junk(struct framer *framer)
{
    uint64_t lost =
        framer->after_drop ? 0 : howmany(framer->junk_bytes, framer->format->usual_size);

    framer->junk_bytes = 0;
    framer->after_drop = false;
    return lost;
}

static inline void deliver(struct framer *framer, const uint8_t *record, uint64_t lost)
{
    if (framer->format->counter_of) {
        unsigned counter = framer->format->counter_of(record);

        if (framer->has_counter)
            lost = MAX(lost, (counter - framer->next_counter) & 0xf);
        framer->has_counter = true;
        framer->next_counter = (counter + 1) & 0xf;
    }
    if (lost)
        framer->on_loss(framer->context, lost);
    framer->on_record(framer->context, record);
}

/* The fast path, for strictly valid records in a row. It reads each head once. */
static size_t cut_valid_records(struct framer *framer, const uint8_t *bytes, size_t available)
{
    const struct format *format = framer->format;
    size_t used = 0, size = format->size_of(format, bytes, true);

    while (size && available - used >= size + HEAD_BYTES) {
        size_t next_size = format->size_of(format, bytes + used + size, true);

        if (!next_size)
            break;
        deliver(framer, bytes + used, 0);
        used += size;
        size = next_size;
    }
    return used;
}

static void cut_records(struct framer *framer, bool idle, bool ended)
{
    const uint8_t *bytes = framer->held.data;
    size_t used = 0;

    while (framer->held.size - used >= HEAD_BYTES) {
        if (!is_out_of_sync(framer))
            used += cut_valid_records(framer, bytes + used, framer->held.size - used);
        size_t junk = junk_at(framer, bytes + used, framer->held.size - used, idle);
        if (junk == NEED_MORE && !ended)
            break;
        if (junk) {
            /* A size that reaches past the end may itself be corrupt, and hide whole records. */
            junk = junk == NEED_MORE ? 1 : junk;
            framer->junk_bytes += junk;
            used += junk;
        } else {
            deliver(framer, bytes + used, end_junk(framer));
            used += framer->format->size_of(framer->format, bytes + used, false);
        }
    }
    buffer_drop_front(&framer->held, used);
}

void framer_feed(struct framer *framer, const uint8_t *data, size_t size)
{
    for (size_t step; size; data += step, size -= step) {
        step = MIN(size, STEP_BYTES);
        if (buffer_append(&framer->held, data, step))
            cut_records(framer, false, false);
        else
            framer->on_loss(framer->context, howmany(step, framer->format->usual_size));
    }
}

void framer_flush(struct framer *framer)
{
    cut_records(framer, true, false);
}

void framer_break(struct framer *framer, bool dropped)
{
    cut_records(framer, true, true);
    framer->junk_bytes += framer->held.size;
    framer->held.size = 0;
    uint64_t lost = end_junk(framer);
    if (lost)
        framer->on_loss(framer->context, lost);
    framer->has_counter = false;
    framer->after_drop = dropped;
}

void framer_free(struct framer *framer)
{
    buffer_free(&framer->held);
}
