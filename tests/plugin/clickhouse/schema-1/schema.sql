-- rankscope's tables on one server. docs/clickhouse.md describes the columns.
--   clickhouse-client --multiquery < schema.sql
CREATE DATABASE IF NOT EXISTS rankscope;

CREATE TABLE IF NOT EXISTS rankscope.steps (
    job String, uid UInt32, attempt UInt32, rank UInt32, world_size UInt32, host String, pid UInt32, tid UInt32,
    step UInt64, start_ns Int64, wall_ns Int64,
    running_ns Int64, run_queue_ns Int64, throttled_ns Int64, irq_ns Int64, page_fault_ns Int64, swap_ns Int64,
    reclaim_ns Int64, compaction_ns Int64, io_wait_ns Int64, gc_ns Int64, data_wait_ns Int64, peer_wait_ns Int64,
    lock_wait_ns Int64, stopped_ns Int64, sleep_ns Int64, unknown_ns Int64,
    busy_ns Float32, stall_ns Float32, stall_cause String, kernels UInt32, calls UInt32, flags UInt8,
    shares_ns Array(Float32), arrival_ns Float32, collectives_ns Array(Float32),
    lead_types Array(UInt8), lead_ns Array(Float32), lead_counts Array(UInt16), lead_pids Array(UInt32),
    lead_tids Array(UInt32), lead_cpus Array(UInt32), lead_domains Array(String), lead_names Array(String),
    day Date MATERIALIZED toDate(toDateTime(intDiv(start_ns, 1000000000)))
) ENGINE = ReplacingMergeTree
PARTITION BY day
ORDER BY (job, uid, attempt, rank, start_ns, pid)
SETTINGS index_granularity = 1024;

-- Where a rank stood when it had ended no step for an interval, or had exited. The latest replaces the earlier.
CREATE TABLE IF NOT EXISTS rankscope.standstills (
    job String, uid UInt32, attempt UInt32, rank UInt32, world_size UInt32, host String, pid UInt32, tid UInt32,
    step UInt64, start_ns Int64, wall_ns Int64,
    running_ns Int64, run_queue_ns Int64, throttled_ns Int64, irq_ns Int64, page_fault_ns Int64, swap_ns Int64,
    reclaim_ns Int64, compaction_ns Int64, io_wait_ns Int64, gc_ns Int64, data_wait_ns Int64, peer_wait_ns Int64,
    lock_wait_ns Int64, stopped_ns Int64, sleep_ns Int64, unknown_ns Int64,
    busy_ns Float32, stall_ns Float32, stall_cause String, kernels UInt32, calls UInt32, flags UInt8,
    shares_ns Array(Float32), arrival_ns Float32, collectives_ns Array(Float32),
    lead_types Array(UInt8), lead_ns Array(Float32), lead_counts Array(UInt16), lead_pids Array(UInt32),
    lead_tids Array(UInt32), lead_cpus Array(UInt32), lead_domains Array(String), lead_names Array(String),
    state String, began_ns Int64, saved_ns Int64, exit_ns Int64, exit_status UInt32, exit_signal UInt32, oom_killed UInt8,
    kernel String, kernel_since_ns Int64, kernel_until_ns Int64, kernel_device UInt32, kernel_stream UInt32,
    communicators Array(String), collective_names Array(String), collective_seqs Array(UInt64),
    collective_last_seqs Array(UInt64), collective_since_ns Array(Int64), collective_until_ns Array(Int64),
    collective_flags Array(UInt8),
    day Date MATERIALIZED toDate(toDateTime(intDiv(start_ns, 1000000000)))
) ENGINE = ReplacingMergeTree(wall_ns)
PARTITION BY day
ORDER BY (job, uid, attempt, rank, start_ns, pid)
SETTINGS index_granularity = 1024;

-- What each node's own verdict found. A finding that has grown replaces its earlier row.
CREATE TABLE IF NOT EXISTS rankscope.findings (
    job String, uid UInt32, attempt UInt32, rank Int64, host String, pid UInt32, found_ns Int64, seen_ns Int64,
    verdict String, cause String, cost_ns Int64, first_step UInt64, last_step UInt64, ranks Array(UInt32),
    culprit_pid UInt32, culprit_comm String, headline String, who String, evidence String, advice String,
    day Date MATERIALIZED toDate(toDateTime(intDiv(found_ns, 1000000000)))
) ENGINE = ReplacingMergeTree(seen_ns)
PARTITION BY toYYYYMM(day)
ORDER BY (job, uid, attempt, rank, found_ns, host);
