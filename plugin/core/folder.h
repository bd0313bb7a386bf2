/* The monitor's folders. It often runs as root, so it writes only in folders that it owns. */
#pragma once

#include "plugin/core/config.h"

/* Makes the folder with `mode` if it is missing. Returns its descriptor, or a negative errno. */
int folder_open_own(const char *path, mode_t mode, error_text *error);
/* Like folder_open_own(), but returns -ENOENT if the folder is missing. */
int folder_open_existing(const char *path, error_text *error);
/* Mode 0700, or 0750 if the folder can be given to `group`, which may be NO_GROUP. */
int folder_make_private(int folder, const char *path, gid_t group, error_text *error);

/* Makes the configuration's `state_dir`, with the folders above it. */
int folder_make_state(const struct config *config, error_text *error);
/* Removes `state_dir` and `state_root` if they are empty. */
void folder_remove_state(const struct config *config);

/*
 * Moves the monitor's own plain files whose names match `pattern`, across file systems too. Each is
 * synced in `to` before it is removed from `from`, and none replaces another. Tries them all, then
 * returns how many were moved, or the last failure. It is safe to call again after a failure.
 */
int folder_move_files(int from, int to, const char *pattern, error_text *error);
