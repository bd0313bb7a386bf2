/* Loads the BPF skeleton, and attaches the hooks that the running kernel allows. */
#pragma once

#include "bpf/probes.h"

#include <probes.skel.h>

struct loader;

enum hook_class {
    HOOKS_CORE,   /* attached while any trainer is followed */
    HOOKS_MEMORY, /* attached while the memory events are on as well */
    HOOK_CLASS_COUNT,
};

/* The error says why there can be no kernel events. Free the loader even on failure. */
int loader_new(struct loader **loader, const struct probes_options *options, error_text *error);
void loader_free(struct loader *loader);
const struct rankscope_bpf *loader_skeleton(const struct loader *loader);
const struct hook *loader_hooks(const struct loader *loader);
/* A hook that the kernel refuses is marked, and stays off. */
void loader_set_attached(struct loader *loader, enum hook_class group, bool attached);
