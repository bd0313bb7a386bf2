/* A rank's facts, as each one's name and value with their NULs. */
#include "plugin/verdict/steps/rank_steps.h"

#define MAX_FACTS_BYTES (64 * KIB)

bool rank_steps_next_fact(const struct rank_steps *rank, struct fact *fact)
{
    const char *first = rank->facts.data;
    size_t at = fact->name ? (size_t)(fact->text - first) + strlen(fact->text) + 1 : 0;

    if (at >= rank->facts.size)
        return false;
    *fact = (struct fact){first + at, first + at + strlen(first + at) + 1};
    return true;
}

const char *rank_steps_fact(const struct rank_steps *rank, const char *name)
{
    for (struct fact fact = {0}; rank_steps_next_fact(rank, &fact);)
        if (!strcmp(fact.name, name))
            return fact.text;
    return NULL;
}

bool rank_steps_set_fact(struct rank_steps *rank, const char *name, const char *text)
{
    struct buffer *facts = &rank->facts;
    size_t name_size = strlen(name) + 1, size = name_size + strlen(text) + 1;
    char *old = (char *)rank_steps_fact(rank, name);

    if (old) {
        const char *rest = old + strlen(old) + 1, *end = (char *)facts->data + facts->size;

        memmove(old - name_size, rest, (size_t)(end - rest));
        facts->size -= (size_t)(rest - old) + name_size;
    }
    if (facts->size + size > MAX_FACTS_BYTES)
        return true;
    char *place = buffer_grow(facts, size);
    if (place)
        memcpy(mempcpy(place, name, name_size), text, size - name_size);
    return place;
}
