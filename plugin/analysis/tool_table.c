/* The table of built-in tools, and the loader of the others. */
#include "plugin/analysis/tool_table.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>

static const struct rankscope_tool *const built_in[] = {
    &ledger_tool, &summary_tool, &offcpu_tool, &device_tool, &stacks_tool,
};

static int load(const char *name, const struct rankscope_tool **tool, error_text *error)
{
    char path[PATH_MAX];

    /* Without a slash, dlopen would search the system's folders and not the current one. */
    snprintf(path, sizeof(path), "%s%s", strchr(name, '/') ? "" : "./", name);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(error, -ENOEXEC, "cannot load the tool %s; give a shared object's path",
                    dlerror());
    *tool = dlsym(library, "rankscope_tool_entry");
    if (*tool)
        return 0;
    dlclose(library);
    return fail(error, -ENOEXEC,
                "%s is no tool; define rankscope_tool_entry, as in rankscope/tool.h", name);
}

int tool_table_find(const char *name, const struct rankscope_tool *extra,
                    const struct rankscope_tool **tool, error_text *error)
{
    const char *ending = strrchr(name, '.');
    char names[256] = "";

    if (strchr(name, '/') || (ending && !strcmp(ending, ".so")))
        return load(name, tool, error);
    for (size_t i = 0; i <= COUNT_OF(built_in); i++) {
        size_t used = strlen(names);

        *tool = i < COUNT_OF(built_in) ? built_in[i] : extra;
        if (!strcmp(name, (*tool)->name))
            return 0;
        snprintf(names + used, sizeof(names) - used, "%s, ", (*tool)->name);
    }
    return fail(error, -ENOENT, "unknown tool \"%s\"; choose %sor the path of a shared object",
                name, names);
}
