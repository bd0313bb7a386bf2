/* The vendor's older reporter callback, built on the callbacks in reporter.c. */
#include "ipc/agent/devices/ascend/private.h"
#include "ipc/agent/rpc.h"

#define MAX_REPORT_BYTES (64 * KIB)

/* A tag is words joined by dots. The first row whose `word` is among them applies. */
static const struct tag {
    const char *word;
    enum rankscope_channel channel;
    uint32_t operation, record_bytes; /* both 0 for a dictionary */
} tags[] = {
    {"hash_dic", RANKSCOPE_CHANNEL_HASH_NAMES, 0, 0},
    {"type_info_dic", RANKSCOPE_CHANNEL_TYPE_NAMES, 0, 0},
    {"api_event", RANKSCOPE_CHANNEL_API, RANKSCOPE_REPORTER_API, RANKSCOPE_API_BYTES},
    {"compact", RANKSCOPE_CHANNEL_COMPACT, RANKSCOPE_REPORTER_COMPACT, RANKSCOPE_COMPACT_BYTES},
    {"additional", RANKSCOPE_CHANNEL_ADDITIONAL, RANKSCOPE_REPORTER_ADDITIONAL,
     RANKSCOPE_ADDITIONAL_BYTES},
};

static bool has_word(const char *tag, const char *word)
{
    for (size_t length; *tag; tag += length + (tag[length] == '.')) {
        length = strcspn(tag, ".");
        if (length == strlen(word) && !memcmp(tag, word, length))
            return true;
    }
    return false;
}

static int32_t report_one(uint32_t operation, uint32_t aging, const void *data, uint32_t length)
{
    if (operation == RANKSCOPE_REPORTER_COMPACT)
        return rankscope_report_compact(aging, data, length);
    if (operation == RANKSCOPE_REPORTER_ADDITIONAL)
        return rankscope_report_additional(aging, data, length);
    return length == RANKSCOPE_API_BYTES ? rankscope_report_api(aging, data)
                                         : RANKSCOPE_REPORT_REFUSED;
}

static int32_t report_tagged(const struct rankscope_reporter_data *report)
{
    const struct tag *tag = tags;
    const char *bytes = report->data;
    int32_t result = RANKSCOPE_REPORT_OK;

    if (!memchr(report->tag, '\0', sizeof(report->tag)) || !bytes ||
        report->length > MAX_REPORT_BYTES)
        return RANKSCOPE_REPORT_REFUSED;
    while (!has_word(report->tag, tag->word))
        if (++tag == tags + COUNT_OF(tags))
            return RANKSCOPE_REPORT_REFUSED;
    if (!tag->record_bytes) {
        if (agent_is_started())
            names_put_bytes(tag->channel, bytes, report->length);
        return RANKSCOPE_REPORT_OK;
    }
    if (report->length % tag->record_bytes)
        return RANKSCOPE_REPORT_REFUSED;
    uint32_t aging = !has_word(report->tag, "unaging");
    for (size_t at = 0; at < report->length; at += tag->record_bytes)
        if (report_one(tag->operation, aging, bytes + at, tag->record_bytes))
            result = RANKSCOPE_REPORT_REFUSED;
    return result;
}

int32_t rankscope_reporter_callback(uint32_t module, uint32_t operation, void *data,
                                    uint32_t length)
{
    struct rankscope_reporter_hash *hash = data;

    switch (operation) {
    case RANKSCOPE_REPORTER_REPORT:
        if (!data || length != sizeof(struct rankscope_reporter_data))
            return RANKSCOPE_REPORT_REFUSED;
        return report_tagged(data);
    case RANKSCOPE_REPORTER_INIT:
        /* Start the agent now, so that the first report does not wait for that. */
        agent_is_started();
        return RANKSCOPE_REPORT_OK;
    case RANKSCOPE_REPORTER_UNINIT:
        if (agent_is_recording())
            rpc_request_drain();
        return RANKSCOPE_REPORT_OK;
    case RANKSCOPE_REPORTER_MAX_LENGTH:
        if (!data || length < sizeof(uint32_t))
            return RANKSCOPE_REPORT_REFUSED;
        *(uint32_t *)data = MAX_REPORT_BYTES;
        return RANKSCOPE_REPORT_OK;
    case RANKSCOPE_REPORTER_HASH:
        if (!hash || length != sizeof(*hash) || !hash->text || !hash->length)
            return RANKSCOPE_REPORT_REFUSED;
        hash->id = rankscope_report_hash(hash->text, hash->length);
        return RANKSCOPE_REPORT_OK;
    case RANKSCOPE_REPORTER_API:
    case RANKSCOPE_REPORTER_EVENT:
    case RANKSCOPE_REPORTER_COMPACT:
    case RANKSCOPE_REPORTER_ADDITIONAL:
        return report_one(operation, 1, data, length);
    default:
        return RANKSCOPE_REPORT_REFUSED;
    }
}
