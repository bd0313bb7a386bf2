/* Chooses the spans that are steps, and pairs the start of a forward pass with its backward pass.
 */
#include "decoders/ascend/keypoints.h"

#define DOMAIN_PHASE "phase"
#define DOMAIN_KEYPOINT "keypoint"

static void give(const struct output *output, const struct device_span *span, const char *domain,
                 const char *name)
{
    const activity_t activity = {
        .kind = RANKSCOPE_MARKER,
        .source_kind = RANKSCOPE_DEVICE,
        .unix_time = true,
        .unfinished = span->unfinished,
        .start_ns = span->start_ns,
        .end_ns = span->end_ns,
        .name = name,
        .domain = domain,
        .id = span->key.keypoint.index_id,
        .device_id = span->key.device_id,
        .stream_id = span->stream_id,
    };

    output_record(output, &activity);
}

/* Several models may run, but steps must neither overlap nor take their numbers from each in turn.
 */
static bool is_step(const struct keypoints *keypoints, const struct device_span *span)
{
    const struct device_span *last = &keypoints->iteration;

    if (span->key.task_id != TAG_ITERATION || keypoints->has_training_steps)
        return span->key.task_id == TAG_STEP;
    return !keypoints->has_iteration ||
           (span->start_ns >= last->end_ns &&
            (span->key.keypoint.model_id == last->key.keypoint.model_id ||
             span->key.keypoint.index_id > last->key.keypoint.index_id));
}

static bool follows_forward(const struct keypoints *keypoints, const struct device_span *span)
{
    const struct device_span *forward = &keypoints->forward;

    return keypoints->has_forward && span->end_ns >= forward->start_ns &&
           span->key.keypoint.model_id == forward->key.keypoint.model_id &&
           span->key.keypoint.index_id == forward->key.keypoint.index_id;
}

/* An evaluation has no backward pass, so a start that stays alone is an instant and no hang. */
void keypoints_finish(struct keypoints *keypoints, const struct output *output)
{
    if (keypoints->has_forward)
        give(output, &keypoints->forward, DOMAIN_KEYPOINT, keypoints->forward.label);
    keypoints->has_forward = false;
}

void keypoints_take(struct keypoints *keypoints, const struct device_span *span,
                    const struct output *output)
{
    unsigned tag = span->key.task_id;

    if (tag == TAG_FORWARD_START) {
        keypoints_finish(keypoints, output);
        keypoints->forward = *span;
        keypoints->has_forward = true;
    } else if (tag == TAG_BACKWARD_END && follows_forward(keypoints, span)) {
        keypoints->forward.end_ns = span->end_ns;
        keypoints->has_forward = false;
        give(output, &keypoints->forward, DOMAIN_PHASE, "forward-backward");
    } else if (is_step(keypoints, span)) {
        if (!span->unfinished) {
            keypoints->iteration = *span;
            keypoints->has_iteration = true;
        }
        give(output, span, DOMAIN_STEP, DOMAIN_STEP);
    } else {
        give(output, span, tag >= TAG_ALL_REDUCE && tag < TAG_STEP ? DOMAIN_PHASE : DOMAIN_KEYPOINT,
             span->label);
    }
}
