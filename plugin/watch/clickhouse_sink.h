/* The ClickHouse sink: feeds the books' new rows and findings to the server. */
#pragma once

#include "plugin/watch/step_table.h"

struct feed;

/* It keeps `service->feed` up to date. Free it even on failure. */
int feed_new(struct feed **feed, struct service *service, struct books *books, error_text *error);
/* After the books' last round. It goes on sending for a few seconds, and leaves the rest on disk.
 */
void feed_free(struct feed *feed);
