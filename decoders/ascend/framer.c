/* Record framing and recovery. */
#include "decoders/ascend/framer.h"

#include "proto/util/base.h"

#define STEP_BYTES (16 * KIB)
#define WAIT SIZE_MAX

/* Whether an unmistakable record begins at `at` and the next follows it as it should. */
static bool is_confirmed(const struct format *format, const uint8_t *at, size_t available)
{
    size_t size = available >= HEAD_BYTES ? format->size_of(at, true) : 0;

    if (!size || size > available)
        return false;
    if (available - size < HEAD_BYTES)
        return true; /* the stream ends here */
    if (!format->size_of(at + size, false))
        return false;
    return !format->counter_of ||
           format->counter_of(at + size) == ((format->counter_of(at) + 1) & 0xf);
}

static bool is_astray(const struct framer *framer)
{
    return framer->junk_bytes || framer->after_drop;
}

/* How many bytes to skip before a record may begin: 0 if one begins at `at`; or WAIT. */
static size_t junk_at(const struct framer *framer, const uint8_t *at, size_t available, bool idle)
{
    const struct format *format = framer->format;
    bool astray = is_astray(framer);
    size_t size = format->size_of(at, astray);

    if (!size)
        return 1;
    if (available < size + (idle ? 0 : HEAD_BYTES))
        return WAIT;
    if (astray ? is_confirmed(format, at, available)
               : format->size_of(at, true) &&
                     (available < size + HEAD_BYTES || format->size_of(at + size, true)))
        return 0;

    /* It may have been cut short, or have a wrong size: then another record begins inside it. */
    if (!idle && available < size + format->max_size + HEAD_BYTES)
        return WAIT;
    for (size_t inside = 1; inside < size; inside++)
        if (is_confirmed(format, at + inside, available - inside))
            return inside;
    return framer->junk_bytes % format->usual_size ? 1 : 0;
}

static uint64_t take_junk(struct framer *framer)
{
    uint64_t lost =
        framer->after_drop ? 0 : howmany(framer->junk_bytes, framer->format->usual_size);

    framer->junk_bytes = 0;
    framer->after_drop = false;
    return lost;
}

static inline void pass_on(struct framer *framer, const uint8_t *record, uint64_t lost)
{
    if (framer->format->counter_of) {
        unsigned counter = framer->format->counter_of(record);

        if (framer->has_counter)
            lost = MAX(lost, (counter - framer->next_counter) & 0xf);
        framer->has_counter = true;
        framer->next_counter = (counter + 1) & 0xf;
    }
    if (lost)
        framer->on_loss(framer, lost);
    framer->on_record(framer, record);
}

/* The usual case, in which each head is read once: unmistakable records, one after another. */
static size_t cut_sound_records(struct framer *framer, const uint8_t *bytes, size_t available)
{
    size_t (*size_of)(const uint8_t *head, bool strict) = framer->format->size_of;
    size_t used = 0, size = size_of(bytes, true);

    while (size && available - used >= size + HEAD_BYTES) {
        size_t next_size = size_of(bytes + used + size, true);

        if (!next_size)
            break;
        pass_on(framer, bytes + used, 0);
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
        size_t junk;

        if (!is_astray(framer))
            used += cut_sound_records(framer, bytes + used, framer->held.size - used);
        junk = junk_at(framer, bytes + used, framer->held.size - used, idle);
        if (junk == WAIT && !ended)
            break;
        if (junk) {
            /* At the end, a size that reaches past it may be the damage, with records behind. */
            junk = junk == WAIT ? 1 : junk;
            framer->junk_bytes += junk;
            used += junk;
        } else {
            pass_on(framer, bytes + used, take_junk(framer));
            used += framer->format->size_of(bytes + used, false);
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
            framer->on_loss(framer, howmany(step, framer->format->usual_size));
    }
}

void framer_pause(struct framer *framer)
{
    cut_records(framer, true, false);
}

void framer_break(struct framer *framer, bool dropped)
{
    uint64_t lost;

    cut_records(framer, true, true);
    framer->junk_bytes += framer->held.size;
    framer->held.size = 0;
    lost = take_junk(framer);
    if (lost)
        framer->on_loss(framer, lost);
    framer->has_counter = false;
    framer->after_drop = dropped;
}

void framer_free(struct framer *framer)
{
    buffer_free(&framer->held);
}
