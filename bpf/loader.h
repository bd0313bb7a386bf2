/* Loads the embedded BPF object, and attaches the hooks that this kernel allows. */
#pragma once

#include "proto/util/base.h"
#include "proto/util/buffer.h"

enum hook_class {
    HOOKS_CORE,   /* attached while any trainer is followed */
    HOOKS_MEMORY, /* and these while the memory events are on too */
};

/* Programs that are of use only together. */
struct hook {
    const char *name;
    bool works;
    char reason[128];
};

#define HOOK_COUNT 9

struct loader {
    struct bpf_object *object;
    struct hook hooks[HOOK_COUNT];
    struct buffer links[HOOK_COUNT]; /* of struct bpf_link * */
    bool attached[2];
};

/* On failure the error says why there can be no kernel events. `log` takes libbpf's messages. */
int loader_open(struct loader *loader, size_t ring_bytes,
                void (*log)(void *context, const char *line), void *context, error_text *error);
void loader_close(struct loader *loader);
/* A hook that the kernel refuses is marked, and stays off. */
void loader_set_attached(struct loader *loader, enum hook_class group, bool attached);
int loader_map_fd(const struct loader *loader, const char *name);
int loader_program_fd(const struct loader *loader, const char *name);
