-- Brings tables of schema 1, which have no column `share_names`, up to schema.sql. No row is rewritten.
--   clickhouse-client --multiquery < upgrade.sql
-- On a cluster, first run this on one replica of each shard, and then the line above on every server:
--   sed 's/^ALTER TABLE .*/&_local/' upgrade.sql | clickhouse-client --multiquery
-- A table that is up to date refuses its statement, and stays as it is.
ALTER TABLE rankscope.steps
    ADD COLUMN share_names String DEFAULT concat('work,unseen,sleep,lock,inApi,kernels,foreignCpu,ownCpu,jobCpu,throttled,irq,',
        'minorFaults,majorFaults,swap,reclaim,compaction,io,gc,gil,data,stopped,peers'),
    ADD COLUMN profiled_ns Float32,
    ADD COLUMN hole_ns Int64,
    ADD COLUMN progress_ns Int64,
    ADD COLUMN effort_ns Float32,
    ADD COLUMN layout UInt32,
    ADD COLUMN group_names Array(String),
    ADD COLUMN group_members Array(String),
    ADD COLUMN group_descriptions Array(String),
    ADD COLUMN segment_groups Array(UInt8),
    ADD COLUMN segment_kinds Array(UInt8),
    ADD COLUMN segment_peers Array(UInt32),
    ADD COLUMN segment_places Array(UInt8),
    ADD COLUMN segment_counts Array(UInt32),
    ADD COLUMN segment_hashes Array(UInt32),
    ADD COLUMN segment_start_ns Array(Float32),
    ADD COLUMN segment_end_ns Array(Float32),
    ADD COLUMN segment_start_shares Array(Float32),
    ADD COLUMN segment_end_shares Array(Float32);

ALTER TABLE rankscope.standstills
    ADD COLUMN share_names String DEFAULT concat('work,unseen,sleep,lock,inApi,kernels,foreignCpu,ownCpu,jobCpu,throttled,irq,',
        'minorFaults,majorFaults,swap,reclaim,compaction,io,gc,gil,data,stopped,peers'),
    ADD COLUMN profiled_ns Float32,
    ADD COLUMN hole_ns Int64,
    ADD COLUMN progress_ns Int64,
    ADD COLUMN effort_ns Float32,
    ADD COLUMN layout UInt32,
    ADD COLUMN group_names Array(String),
    ADD COLUMN group_members Array(String),
    ADD COLUMN group_descriptions Array(String),
    ADD COLUMN segment_groups Array(UInt8),
    ADD COLUMN segment_kinds Array(UInt8),
    ADD COLUMN segment_peers Array(UInt32),
    ADD COLUMN segment_places Array(UInt8),
    ADD COLUMN segment_counts Array(UInt32),
    ADD COLUMN segment_hashes Array(UInt32),
    ADD COLUMN segment_start_ns Array(Float32),
    ADD COLUMN segment_end_ns Array(Float32),
    ADD COLUMN segment_start_shares Array(Float32),
    ADD COLUMN segment_end_shares Array(Float32),
    ADD COLUMN final_state Array(UInt8);
