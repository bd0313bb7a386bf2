/* A few bytes for each record, which make a sound trace file of a job that has enough steps. */
#pragma once

#include "tests/fuzz/fuzz.h"

enum trace_scene {
    SCENE_EACH_KIND,
    SCENE_SLOW,
    SCENE_HUNG,
    SCENE_DIED,
    SCENE_SLOW_DEVICE,
    SCENE_TIMED_DEVICE,
    SCENE_STARVED,
    SCENE_SAMPLED,
    SCENE_RAISED,
    SCENES
};

/* Both append: the script for a seed, and the file that any script makes. */
void trace_script_write(enum trace_scene scene, struct buffer *script);
void trace_script_run(struct input script, struct buffer *file);
