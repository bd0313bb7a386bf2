/* Keeps a rank's latest operations in each communicator, and compares them with its usual step. */
#include "plugin/verdict/steps/rank_steps.h"
#include "proto/util/text.h"

#define MAX_COMMUNICATORS 8192
/* Of a step's calls in one communicator, only so many are compared with earlier steps. */
#define MAX_PLACES 512
#define MAX_RARE_CALLS 8
/* A changed loop is the usual one after so many steps at most. */
#define MAX_VOTES 16
/* A call is usual once it leads the others at its place by so many steps. */
#define MIN_VOTES 2

/* The call that most steps made at one place, by a Boyer-Moore majority vote. */
struct usual_call {
    struct signature call;
    uint32_t calls_before; /* in all communicators */
    uint16_t votes, size_votes;
};

struct rare_call {
    struct signature call;
    uint64_t step, interval;
};

struct usual_calls {
    struct usual_call *places;
    uint32_t place_count;
    uint32_t place;    /* of the next call in this step */
    uint32_t steps;    /* that have ended, up to MAX_VOTES */
    bool has_departed; /* in this step */
    struct rare_call rare[MAX_RARE_CALLS];
};

struct communicator *rank_steps_get_communicator(struct rank_steps *rank, const char *name)
{
    return table_get(&rank->communicators, name, strlen(name), sizeof(struct communicator),
                     MAX_COMMUNICATORS);
}

static void free_arrays(struct communicator *communicator)
{
    free(communicator->members);
    free(communicator->operations);
    free(communicator->departures);
    if (communicator->usual)
        free(communicator->usual->places);
    free(communicator->usual);
}

void communicators_free(struct table *communicators)
{
    TABLE_EACH(communicator, communicator, communicators)
        free_arrays(communicator);
    table_clear(communicators);
}

/* Sets the count to 0, and `ok` to false, when out of memory. */
static void *copy_array(const void *items, uint32_t *count, size_t item_size, bool *ok)
{
    void *copy = *count ? calloc(*count, item_size) : NULL;

    if (copy)
        return memcpy(copy, items, *count * item_size);
    *ok &= !*count;
    *count = 0;
    return NULL;
}

bool rank_steps_set_communicator(struct rank_steps *rank, const char *name,
                                 const struct communicator *original, bool is_last)
{
    struct communicator *kept = rank_steps_get_communicator(rank, name), copy = *original;
    bool ok = true;

    if (!kept)
        return true;
    copy.entry = kept->entry;
    copy.is_used |= copy.current.start_ns || copy.current.call.name[0];
    copy.members = copy_array(copy.members, &copy.member_count, sizeof(uint32_t), &ok);
    copy.operations =
        copy_array(copy.operations, &copy.operation_count, sizeof(struct operation), &ok);
    copy.departures =
        copy_array(copy.departures, &copy.departure_count, sizeof(struct departure), &ok);
    copy.usual = NULL;
    free_arrays(kept);
    *kept = copy;
    if (is_last)
        rank->last_communicator = kept;
    return ok;
}

bool rank_steps_copy_communicators(struct rank_steps *rank, const struct rank_steps *from)
{
    bool ok = true;

    TABLE_EACH(communicator, original, &from->communicators)
        ok &= rank_steps_set_communicator(rank, communicator_name(original), original,
                                          original == from->last_communicator);
    return ok;
}

bool communicators_copy_usual(struct rank_steps *rank, const struct rank_steps *from)
{
    bool ok = true;

    TABLE_EACH(communicator, original, &from->communicators) {
        struct communicator *copy = rank_steps_get_communicator(rank, communicator_name(original));
        struct usual_calls *usual = NULL;

        if (copy && original->usual)
            usual = copy->usual = copy_array(original->usual, &(uint32_t){1}, sizeof(*usual), &ok);
        if (usual)
            usual->places =
                copy_array(usual->places, &usual->place_count, sizeof(*usual->places), &ok);
    }
    return ok;
}

size_t communicator_bytes(const struct communicator *communicator)
{
    const struct usual_calls *usual = communicator->usual;

    return sizeof(*communicator) + communicator->member_count * sizeof(uint32_t) +
           communicator->operation_count * sizeof(struct operation) +
           communicator->departure_count * sizeof(struct departure) +
           (usual ? sizeof(*usual) + usual->place_count * sizeof(*usual->places) : 0);
}

static bool update_operation(struct operation *operation, const activity_t *record)
{
    if (operation->seq != record->seq || operation->start_ns != record->start_ns)
        return false;
    operation->end_ns = record->end_ns;
    operation->is_open = record->unfinished;
    return true;
}

void communicators_update_operation(struct rank_steps *rank, const activity_t *record)
{
    struct communicator *communicator =
        table_find(&rank->communicators, record->comm_name, strlen(record->comm_name));

    if (!communicator)
        return;
    update_operation(&communicator->current, record);
    for (uint32_t i = 0; i < communicator->operation_count; i++)
        if (update_operation(&communicator->operations[i], record) &&
            !communicator->current.is_open)
            communicator->current = communicator->operations[i];
}

void communicators_close_before(struct table *communicators, int64_t ns)
{
    TABLE_EACH(communicator, communicator, communicators) {
        communicator->current.is_open &= communicator->current.end_ns >= ns;
        for (uint32_t i = 0; i < communicator->operation_count; i++)
            communicator->operations[i].is_open &= communicator->operations[i].end_ns >= ns;
    }
}

bool communicators_add_group(struct rank_steps *rank, const char *name, const uint32_t *members,
                             uint32_t member_count, const char *description)
{
    struct communicator *communicator = rank_steps_get_communicator(rank, name);
    bool ok = true;

    if (!communicator)
        return true;
    free(communicator->members);
    communicator->members = copy_array(members, &member_count, sizeof(*members), &ok);
    communicator->member_count = member_count;
    text_repair(communicator->description, sizeof(communicator->description),
                description ? description : "");
    return ok;
}

void communicators_add_range(struct call_cursor *cursor, const activity_t *record)
{
    if (strcmp(record->domain, DOMAIN_PHASE) != 0)
        return;
    cursor->phase_end_ns = record->end_ns;
    text_repair(cursor->phase, sizeof(cursor->phase), record->name);
}

/* Appends to an array that drops its oldest item at `limit`. NULL when out of memory. */
static void *append_bounded(void *items, uint32_t *count, uint32_t limit, const void *item,
                            size_t size)
{
    if (*count >= limit)
        memmove(items, (char *)items + size, --*count * size);
    else
        items = realloc(items, (*count + 1) * size);
    if (items)
        memcpy((char *)items + (*count)++ * size, item, size);
    return items;
}

static bool add_departure(struct communicator *communicator, const struct departure *departure)
{
    if (communicator->usual->has_departed)
        return true;
    communicator->usual->has_departed = true;

    struct departure *departures =
        append_bounded(communicator->departures, &communicator->departure_count, MAX_DEPARTURES,
                       departure, sizeof(*departure));
    if (departures)
        communicator->departures = departures;
    return departures;
}

static bool have_same_size(const struct signature *a, const struct signature *b)
{
    return a->count == b->count && !strcmp(a->data_type, b->data_type);
}

/* Returns the interval in steps if the call has now come twice at the same one, or else 0. */
static uint32_t note_rare_call(struct usual_calls *usual, const struct signature *call,
                               uint64_t step)
{
    struct rare_call *oldest = usual->rare;

    for (struct rare_call *rare = usual->rare; rare < usual->rare + MAX_RARE_CALLS; rare++) {
        if (!strcmp(rare->call.name, call->name) && have_same_size(&rare->call, call)) {
            uint64_t interval = step - rare->step, before = rare->interval;

            *rare = (struct rare_call){*call, step, interval ? interval : before};
            return interval == before ? (uint32_t)interval : 0;
        }
        oldest = rare->step < oldest->step ? rare : oldest;
    }
    *oldest = (struct rare_call){*call, step, 0};
    return 0;
}

static void vote(struct usual_call *place, const struct signature *call, uint32_t calls_before)
{
    if (!place->votes)
        *place = (struct usual_call){.call = *call};
    if (strcmp(place->call.name, call->name) != 0) {
        place->votes--;
        return;
    }
    place->votes = MIN(place->votes + 1, MAX_VOTES);
    place->calls_before = calls_before;
    if (!place->size_votes)
        place->call = *call;
    if (have_same_size(&place->call, call))
        place->size_votes = MIN(place->size_votes + 1, MAX_VOTES);
    else
        place->size_votes--;
}

static bool compare_with_usual(struct communicator *communicator, struct operation *operation,
                               uint32_t calls_before)
{
    struct usual_calls *usual = communicator->usual;
    struct departure departure = {operation->seq, operation->step, .made = operation->call};

    if (usual->place == MAX_PLACES)
        return true;
    if (usual->place == usual->place_count) {
        struct usual_call *places = append_bounded(usual->places, &usual->place_count, MAX_PLACES,
                                                   &(struct usual_call){0}, sizeof(*places));

        if (!places)
            return false;
        usual->places = places;
    }
    struct usual_call *place = &usual->places[usual->place++];
    bool has_usual = place->votes >= MIN_VOTES;
    /* A size that changes from step to step is no departure. */
    bool is_usual =
        has_usual && !strcmp(place->call.name, operation->call.name) &&
        (place->size_votes < MIN_VOTES || have_same_size(&place->call, &operation->call));

    if (is_usual) {
        operation->usual_steps = place->votes;
        operation->is_early = calls_before < place->calls_before;
    } else if (has_usual) {
        departure.usual = place->call;
    }
    vote(place, &operation->call, calls_before);
    if (is_usual || usual->has_departed || usual->steps < MIN_VOTES)
        return true;
    operation->period_steps = note_rare_call(usual, &operation->call, operation->step);
    return add_departure(communicator, &departure);
}

static bool add_host_operation(struct communicator *communicator, struct call_cursor *cursor,
                               struct operation *operation)
{
    /* Of several traces, an earlier one may have seen it unfinished. */
    for (uint32_t i = 0; i < communicator->operation_count; i++) {
        struct operation *known = &communicator->operations[i];

        if (known->seq == operation->seq && known->start_ns == operation->start_ns) {
            known->end_ns = operation->end_ns;
            known->is_open = operation->is_open;
            *operation = *known;
            return true;
        }
    }
    if (!communicator->usual)
        communicator->usual = calloc(1, sizeof(*communicator->usual));
    if (!communicator->usual || !compare_with_usual(communicator, operation, cursor->calls++))
        return false;

    struct operation *operations =
        append_bounded(communicator->operations, &communicator->operation_count, MAX_OPERATIONS,
                       operation, sizeof(*operation));
    if (operations)
        communicator->operations = operations;
    return operations;
}

static struct operation operation_of(const activity_t *record, uint64_t step)
{
    struct operation operation = {
        .call.count = record->count,
        .seq = record->seq,
        .step = step,
        .start_ns = record->start_ns,
        .end_ns = record->end_ns,
        .tid = record->tid,
        .peer = record->peer,
        .has_peer = record->has_peer,
        .is_open = record->unfinished,
        .is_async = record->asynchronous,
    };

    text_repair(operation.call.name, sizeof(operation.call.name), record->name);
    text_repair(operation.call.data_type, sizeof(operation.call.data_type), record->data_type);
    return operation;
}

bool communicator_note_on_device(struct communicator *communicator, const activity_t *record)
{
    struct operation *latest = &communicator->on_device.latest;

    if (!latest->is_open || (!record->unfinished && record->seq >= latest->seq))
        *latest = operation_of(record, 0);
    communicator->on_device.begun = MAX(communicator->on_device.begun, record->seq + 1);
    return !record->unfinished;
}

void communicator_follow_device(struct communicator *communicator, bool is_waiting, int64_t now_ns)
{
    struct operation latest = communicator->on_device.latest;
    uint64_t begun = communicator->on_device.begun;

    if (!begun || !communicator->is_used)
        return;
    latest.step = communicator->current.step;
    latest.is_open &= is_waiting;
    latest.is_async = false;
    latest.end_ns = latest.is_open ? now_ns : latest.start_ns;
    communicator->current = latest;
    communicator->last_seq = begun - 1;
    while (communicator->operation_count &&
           communicator->operations[communicator->operation_count - 1].seq >= begun)
        communicator->operation_count--;
    for (uint32_t i = 0; latest.is_open && i < communicator->operation_count; i++) {
        struct operation *operation = &communicator->operations[i];

        if (operation->seq < latest.seq)
            continue;
        operation->is_open = true;
        operation->is_async = false;
        operation->end_ns = now_ns;
        if (operation->seq == latest.seq)
            communicator->current = *operation;
    }
}

bool communicators_add_operation(struct rank_steps *rank, struct call_cursor *cursor,
                                 const activity_t *record, uint64_t step)
{
    struct communicator *communicator = rank_steps_get_communicator(rank, record->comm_name);
    struct operation operation = operation_of(record, step);

    if (!communicator)
        return true;
    if (record->start_ns < cursor->phase_end_ns)
        memcpy(operation.phase, cursor->phase, sizeof(operation.phase));
    if (record->tid && !add_host_operation(communicator, cursor, &operation))
        return false;

    const struct operation *current = &communicator->current;
    bool is_same = current->seq == operation.seq && current->start_ns == operation.start_ns;
    if (is_same || !current->is_open || current->end_ns <= operation.start_ns)
        communicator->current = operation;
    communicator->is_used = true;
    communicator->is_unnumbered = !record->tid;
    communicator->last_seq = MAX(communicator->last_seq, record->seq);
    rank->last_communicator = communicator;
    return true;
}

static bool end_step(struct communicator *communicator, uint64_t step)
{
    struct usual_calls *usual = communicator->usual;
    bool ok = true;

    if (usual->place < usual->place_count && usual->places[usual->place].votes >= MIN_VOTES) {
        const struct departure departure = {communicator->last_seq + 1, step,
                                            .usual = usual->places[usual->place].call};

        ok = add_departure(communicator, &departure);
    }
    for (uint32_t i = usual->place; i < usual->place_count; i++)
        usual->places[i].votes -= usual->places[i].votes > 0;
    usual->steps = MIN(usual->steps + 1, MAX_VOTES);
    usual->place = 0;
    usual->has_departed = false;
    return ok;
}

bool communicators_end_step(struct rank_steps *rank, struct call_cursor *cursor, uint64_t step)
{
    bool ok = true;

    TABLE_EACH(communicator, communicator, &rank->communicators)
        if (communicator->usual)
            ok &= end_step(communicator, step);
    cursor->calls = 0;
    return ok;
}
