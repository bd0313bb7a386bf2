/* Stores a trainer's Facts when they change. Their sources repeat them, for a later monitor. */
#include "plugin/sources/private.h"

#define MAX_FACTS 128
/* Facts share their store with Groups, which they must not evict. */
#define MAX_CHANGES 16

struct fact {
    struct entry entry; /* by name */
    unsigned hash, changes;
};

void facts_add(struct trainer_sources *sources, const activity_t *record)
{
    struct fact *fact =
        table_get(&sources->facts, record->name, strlen(record->name), sizeof(*fact), MAX_FACTS);
    unsigned hash = table_hash(record->text, strlen(record->text));

    if (!fact || (fact->changes && fact->hash == hash) || fact->changes == MAX_CHANGES)
        return;
    fact->hash = hash;
    fact->changes++;
    activity_t copy = *record;
    copy.pid = (uint32_t)sources->trainer->pid;
    trainer_add_lasting(sources->trainer, &copy);
}
