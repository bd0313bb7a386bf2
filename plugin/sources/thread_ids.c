/* Maps the thread ids that a container's processes see to the host's. */
#include "plugin/sources/private.h"

#define MIN_THREAD_IDS 1024 /* a trainer may keep this many even past its tenant's limit */
#define MAX_THREAD_IDS 65536
#define MAX_THREAD_IDS_PER_TENANT (4 * MAX_THREAD_IDS)

struct thread_id {
    struct entry entry;
    pid_t tid;
};

void thread_ids_add(void *context, pid_t pid, pid_t tid, pid_t own_tid)
{
    struct trainer_sources *sources = context;
    const pid_t key[] = {pid, own_tid};
    size_t count = table_count(&sources->thread_ids);

    if (count >= MAX_THREAD_IDS ||
        (count >= MIN_THREAD_IDS && sources->tenant->thread_ids >= MAX_THREAD_IDS_PER_TENANT))
        table_remove(&sources->thread_ids, table_oldest(&sources->thread_ids));
    struct thread_id *id = table_get(&sources->thread_ids, key, sizeof(key), sizeof(*id), SIZE_MAX);
    if (id)
        id->tid = tid;
    sources->tenant->thread_ids += table_count(&sources->thread_ids) - count;
}

void thread_ids_clear(struct trainer_sources *sources)
{
    sources->tenant->thread_ids -= table_count(&sources->thread_ids);
    table_clear(&sources->thread_ids);
}

pid_t thread_ids_find(const struct trainer_sources *sources, pid_t pid, pid_t own_tid)
{
    const pid_t key[] = {pid, own_tid};
    const struct thread_id *id = table_find(&sources->thread_ids, key, sizeof(key));

    return id ? id->tid : -1;
}
