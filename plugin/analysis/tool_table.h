/* Finds tools by name: the built-in ones, and those in shared objects. */
#pragma once

#include "proto/util/base.h"

#include <rankscope/tool.h>

extern const struct rankscope_tool ledger_tool, summary_tool, offcpu_tool, device_tool, stacks_tool;

/* A name with a slash or with the ending .so is a file. It is loaded, and stays loaded. */
/* `extra` is one more built-in tool, of a higher layer. */
int tool_table_find(const char *name, const struct rankscope_tool *extra,
                    const struct rankscope_tool **tool, error_text *error);
