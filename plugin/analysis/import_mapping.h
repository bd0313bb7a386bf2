/*
 * Maps the processes in imported files to trainers. The match depends on the other input files, so
 * imported chunks name no trainer, and the mapping is applied to each record as it is read.
 */
#pragma once

#include "plugin/analysis/catalog.h"

/* After all files are read: adds each imported process to its shard, and fills `mappings`. */
int import_mappings_build(struct buffer *mappings, struct catalog *catalog, error_text *error);
/* Adjusts an imported record and sets `trainer`. False to drop it, as when our trace has it too. */
bool import_mapping_apply(const struct import_mapping *mapping, struct rankscope_trainer *trainer,
                          activity_t *record);
