/* Writes the bytes of Ascend's channels into the ring. Needs a started agent. */
#pragma once

#include "ipc/ring/ring.h"

/* Writes `raw.size` bytes. If the ring is full, the channel's next bytes are marked `after_drop`.
 */
int channel_put(struct ring_raw raw, const void *data);
/* A whole record or line of a host channel. If the ring is full, one is counted as lost. */
void channel_put_report(enum rankscope_channel channel, const void *data, size_t size);
