/* Makes and removes the spool folder of a monitor that has no clickhouse_spool setting. */
#include "plugin/clickhouse/default_spool.h"

#include "plugin/core/folder.h"

#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* Moves in the rows that version 0.1.0 left in its default spool, so that they are still sent. */
static void migrate_old_spool(const struct config *config, int spool, struct log *log)
{
    char path[sizeof(config->socket) + sizeof(".spool")] = STATE_FOLDER "/spool";
    error_text error;
    int moved;

    if (strcmp(config->socket, RANKSCOPE_DEFAULT_SOCKET) != 0)
        snprintf(path, sizeof(path), "%s.spool", config->socket);
    if (!strcmp(path, config->clickhouse_spool))
        return;
    int old = folder_open_existing(path, &error);
    if (old == -ENOENT)
        return;
    if (old < 0)
        moved = old;
    else if (flock(old, LOCK_EX | LOCK_NB))
        moved = fail_errno(&error, "another monitor may be using it");
    else
        moved = folder_move_files(old, spool, "*.rows", &error);
    if (moved < 0)
        log_warning(log, "rows in %s are not sent until a later start can move them: %s", path,
                    error.text);
    else
        rmdir(path);
    close_if_open(old);
}

int default_spool_make(const struct config *config, struct log *log, error_text *error)
{
    error_text cause;
    int result = folder_make_state(config, &cause);
    int spool = result ? result : folder_open_own(config->clickhouse_spool, 0700, &cause);

    if (spool < 0)
        return fail(error, spool, "%s; set clickhouse_spool to a folder for this monitor alone",
                    cause.text);
    migrate_old_spool(config, spool, log);
    close(spool);
    return 0;
}

void default_spool_remove(const struct config *config, struct log *log)
{
    if (!config->is_private)
        return;
    if (rmdir(config->clickhouse_spool) && errno == ENOTEMPTY)
        log_warning(log,
                    "rows for ClickHouse stay in %s; to send them, give that to a monitor as "
                    "clickhouse_spool",
                    config->clickhouse_spool);
    folder_remove_state(config);
}
