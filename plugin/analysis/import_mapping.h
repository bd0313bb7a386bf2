/*
 * Maps imported processes to trainers. Which trainer a process is depends on the other inputs, so
 * its chunks name none, and the mapping is applied to each record as it is read.
 */
#pragma once

#include "plugin/analysis/catalog.h"

/* After all files are read: adds each imported process to its shard, and fills `mappings`. */
int import_mappings_build(struct buffer *mappings, struct catalog *catalog, error_text *error);
/* Adjusts a record and gives its trainer. Returns whether to keep it: our trace may have it too. */
bool import_mapping_apply(const struct import_mapping *mapping, struct rankscope_trainer *trainer,
                          activity_t *record);
