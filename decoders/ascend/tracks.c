/* Ids come and go in order, so neighbours share a page, which is in the cache when they are next.
 */
#include "decoders/ascend/tracks.h"

#include "proto/util/bound.h"

#define PAGE_TRACKS 16
#define MAX_PAGES BOUND(16384, 4)

struct page_key {
    uint32_t device_id, stream_id, number, batch;
};

struct page {
    struct entry entry;
    uint32_t used; /* a bit for each track */
    struct watched_track tracks[PAGE_TRACKS];
};

static struct page_key page_of(const struct task_key *key, uint32_t batch)
{
    return (struct page_key){key->device_id, key->stream_id, key->task_id / PAGE_TRACKS, batch};
}

static void remove_page(struct tracks *tracks, struct page *page)
{
    for (size_t i = 0; page->used >> i; i++)
        calls_unwatch(&page->tracks[i]);
    table_remove(&tracks->pages, page);
}

struct watched_track *tracks_find(const struct tracks *tracks, const struct task_key *key,
                                  uint32_t batch)
{
    const struct page_key page_key = page_of(key, batch);
    struct page *page = table_find(&tracks->pages, &page_key, sizeof(page_key));
    unsigned at = key->task_id % PAGE_TRACKS;

    return page && page->used >> at & 1 ? &page->tracks[at] : NULL;
}

struct watched_track *tracks_get(struct tracks *tracks, const struct task_key *key, uint32_t batch)
{
    const struct page_key page_key = page_of(key, batch);
    struct page *page = table_find(&tracks->pages, &page_key, sizeof(page_key));
    unsigned at = key->task_id % PAGE_TRACKS;

    if (!page && table_count(&tracks->pages) >= MAX_PAGES)
        remove_page(tracks, table_oldest(&tracks->pages));
    if (!page)
        page = table_add(&tracks->pages, &page_key, sizeof(page_key), sizeof(*page));
    if (!page)
        return NULL;
    page->used |= 1U << at;
    return &page->tracks[at];
}

void tracks_remove(struct tracks *tracks, const struct task_key *key, struct watched_track *track)
{
    unsigned at = key->task_id % PAGE_TRACKS;
    struct page *page = (struct page *)((char *)(track - at) - offsetof(struct page, tracks));

    calls_unwatch(track);
    page->used &= ~(1U << at);
    if (!page->used)
        remove_page(tracks, page);
}

void tracks_free(struct tracks *tracks)
{
    TABLE_EACH(page, page, &tracks->pages)
        remove_page(tracks, page);
}
