/* Reads the members of HCCL's groups from the profiler_metadata.json that torch_npu writes. */
#include "plugin/import/ascend/private.h"

#include <stdio.h>

#define METADATA "profiler_metadata.json"

/* If the capture is a symlink, the file may be beside the link or its target. */
static json_object *read_metadata(const struct capture *capture)
{
    int folder_length = (int)(base_name(capture->path) - capture->path);
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%.*s" METADATA, folder_length, capture->path);
    json_object *metadata = capture_read_json(path);
    snprintf(path, sizeof(path), "%s/../" METADATA, capture->path);
    return metadata ?: capture_read_json(path);
}

static bool read_ranks(json_object *list, struct buffer *ranks)
{
    ranks->size = 0;
    if (!json_object_is_type(list, json_type_array))
        return false;
    for (size_t i = 0; i < json_object_array_length(list); i++) {
        json_object *item = json_object_array_get_idx(list, i);
        int64_t number =
            json_object_is_type(item, json_type_int) ? json_object_get_int64(item) : -1;
        uint32_t rank = (uint32_t)number;

        if (number != rank || !buffer_append(ranks, &rank, sizeof(rank)))
            return false;
    }
    return ranks->size > 0;
}

void capture_send_groups(const struct capture_context *context, const struct capture *capture)
{
    int64_t at_ns = (int64_t)MIN(capture->start_us, MAX_TIME_NS / US_NS) * US_NS;
    json_object *metadata = read_metadata(capture);
    json_object *groups = json_object_object_get(metadata, "parallel_group_info");
    struct buffer ranks = {0};
    size_t damaged = 0;

    if (json_object_is_type(groups, json_type_object)) {
        json_object_object_foreach(groups, name, group) {
            if (!read_ranks(json_object_object_get(group, "global_ranks"), &ranks)) {
                damaged++;
                continue;
            }
            const activity_t record = {.kind = RANKSCOPE_GROUP,
                                       .unix_time = true,
                                       .start_ns = at_ns,
                                       .end_ns = at_ns,
                                       .comm_name = name,
                                       .description = capture_json_text(group, "/group_name"),
                                       .ranks = ranks.data,
                                       .rank_count = (uint32_t)BUFFER_COUNT(&ranks, uint32_t)};
            context->sink->group(context->sink->context, &record);
        }
    }
    if (damaged)
        capture_note(context, "%zu group(s) in " METADATA " have no list of ranks", damaged);
    buffer_free(&ranks);
    json_object_put(metadata);
}
