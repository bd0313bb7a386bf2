/* Makes steps and phases of the keypoints that a framework puts on a device's streams. */
#pragma once

#include "decoders/ascend/output.h"
#include "decoders/ascend/pairing.h"

/* One for each device. It starts as zeros. */
struct keypoints {
    bool has_training_steps; /* the caller sets this as soon as one starts */
    bool has_iteration, has_forward;
    struct device_span iteration; /* the latest that was taken for a step */
    struct device_span forward;   /* the start that waits for the end of its backward pass */
};

void keypoints_take(struct keypoints *keypoints, const struct device_span *span,
                    const struct output *output);
/* Gives out what is held. */
void keypoints_finish(struct keypoints *keypoints, const struct output *output);
