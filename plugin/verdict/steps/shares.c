/* Divides a step's ledger into shares, which tell its parts apart as finely as causes need. */
#include "plugin/verdict/steps/rank_steps_builder.h"

static const enum share shares_of_parts[PART_COUNT] = {
    [PART_RUNNING] = SHARE_WORK,
    [PART_RUN_QUEUE] = SHARE_JOB_CPU,
    [PART_THROTTLED] = SHARE_THROTTLED,
    [PART_IRQ] = SHARE_IRQ,
    [PART_PAGE_FAULT] = SHARE_MINOR_FAULTS,
    [PART_SWAP] = SHARE_SWAP,
    [PART_RECLAIM] = SHARE_RECLAIM,
    [PART_COMPACTION] = SHARE_COMPACTION,
    [PART_IO_WAIT] = SHARE_IO,
    [PART_GC] = SHARE_GC,
    [PART_DATA_WAIT] = SHARE_DATA,
    [PART_PEER_WAIT] = SHARE_PEERS,
    [PART_LOCK_WAIT] = SHARE_LOCK,
    [PART_STOPPED] = SHARE_STOPPED,
    [PART_SLEEP] = SHARE_SLEEP,
    [PART_UNKNOWN] = SHARE_UNSEEN,
};

/* Waits for the GIL are futex waits that time out while another thread of the process runs. */
static void share_out_gil(const struct rank_steps_builder *builder, struct step_row *row)
{
    const struct rank_steps *rank = builder->rank;
    const int64_t *timeouts_ns = builder->seen.timeouts_ns;
    double all_ns = (double)(timeouts_ns[PART_LOCK_WAIT] + timeouts_ns[PART_PEER_WAIT] +
                             timeouts_ns[PART_DATA_WAIT]);
    double siblings_ns = 0, handed_ns = 0;

    EACH_CONTRIBUTION(item, rank, row) {
        if (item->contributor->pid != rank->trainer.pid)
            continue;
        siblings_ns +=
            item->type == SHARE_WORK && item->contributor->tid != rank->tid ? item->ns : 0;
        handed_ns += item->type == CONTRIBUTION_WOKE ? item->ns : 0;
    }
    if (!all_ns || siblings_ns < all_ns / 2)
        return;
    /* A holder that lets go of its own accord ends the wait early. */
    share_move(row, SHARE_LOCK, SHARE_GIL,
               (double)timeouts_ns[PART_LOCK_WAIT] + MIN(handed_ns, all_ns));
    share_move(row, SHARE_PEERS, SHARE_GIL, (double)timeouts_ns[PART_PEER_WAIT]);
    share_move(row, SHARE_DATA, SHARE_GIL, (double)timeouts_ns[PART_DATA_WAIT]);
}

static void share_out_calls(const struct step_extras *seen, const struct device_overlap *device,
                            struct step_row *row)
{
    share_move(row, SHARE_SLEEP, SHARE_IN_API,
               (double)(seen->api_sleep_ns - device->hidden_ns[PART_SLEEP]));
    share_move(row, SHARE_LOCK, SHARE_IN_API,
               (double)(seen->api_lock_ns - device->hidden_ns[PART_LOCK_WAIT]));
}

void shares_add_device_work(struct step_row *row, const struct device_work *work)
{
    row->kernels = work->kernels;
    row->shares[SHARE_KERNELS] = (float)work->kernels_ns;
    row->shares[SHARE_UNTIMED] = (float)(work->untimed_ns - work->extrapolated_ns);
    row->shares[SHARE_PEERS] += (float)(work->transfers_ns + work->extrapolated_ns);
}

void shares_close(struct rank_steps_builder *builder, const struct ledger_step *step,
                  struct step_row *row)
{
    const struct step_extras *seen = &builder->seen;
    const struct device_overlap device = device_end_overlap(builder, step);

    for (int part = 0; part < PART_COUNT; part++) {
        row->shares[shares_of_parts[part]] =
            (float)MAX(0, row->parts[part] - device.hidden_ns[part]);
        contributions_add_launching(builder, shares_of_parts[part], device.doubted_ns[part]);
    }
    if (builder->stream.state == STREAM_IS_TIMED && !builder->in_tail)
        contributions_add_device_phases(builder);
    contributions_add_phases(builder, step);
    contributions_close(builder, row);
    /* A fault that goes to the disk also spends time on the CPU, finding pages and mapping them. */
    share_move(row, SHARE_MINOR_FAULTS, SHARE_MAJOR_FAULTS, 2 * (double)seen->paging_ns);
    /* A file system waits for its journal without calling it I/O. */
    if (row->shares[SHARE_IO] > 0)
        share_move(row, SHARE_LOCK, SHARE_IO, (double)seen->uninterruptible_ns);
    share_out_calls(seen, &device, row);
    if (builder->stream.state != STREAM_IS_UNKNOWN && !builder->in_tail) {
        share_out_gil(builder, row);
        stream_end_host_step(builder, row, device.hidden_ns);
        return;
    }
    struct device_work work = {0};
    /* Otherwise the device is still in an earlier step. */
    if (!stream_pending_rows(builder))
        work = device_end_work(builder, step->end_ns);
    shares_add_device_work(row, &work);
    share_move(row, SHARE_UNTIMED, SHARE_KERNELS, row->shares[SHARE_UNTIMED]);
    if (!stream_pending_rows(builder) || !builder->stream.has_collectives)
        segments_close(builder, row);
    share_out_gil(builder, row);
}
