-- rankscope's tables on a cluster. Run schema.sql's statements first, and then these, on every server:
--   sed 's/\<rankscope\>/rankscope_template/' schema.sql | cat - schema_sharded.sql | clickhouse-client --multiquery
-- It needs a cluster named `rankscope` with internal_replication, and the macros {shard} and {replica}.
-- A node's rows of a job go to one shard: an insert makes one part, and a later row can replace an earlier.
CREATE DATABASE IF NOT EXISTS rankscope;

CREATE TABLE IF NOT EXISTS rankscope.steps_local AS rankscope_template.steps
ENGINE = ReplicatedReplacingMergeTree('/clickhouse/tables/{shard}/rankscope/steps', '{replica}')
PARTITION BY day
ORDER BY (job, uid, attempt, rank, start_ns, pid)
SETTINGS index_granularity = 1024;

CREATE TABLE IF NOT EXISTS rankscope.standstills_local AS rankscope_template.standstills
ENGINE = ReplicatedReplacingMergeTree('/clickhouse/tables/{shard}/rankscope/standstills', '{replica}', wall_ns)
PARTITION BY day
ORDER BY (job, uid, attempt, rank, start_ns, pid)
SETTINGS index_granularity = 1024;

CREATE TABLE IF NOT EXISTS rankscope.findings_local AS rankscope_template.findings
ENGINE = ReplicatedReplacingMergeTree('/clickhouse/tables/{shard}/rankscope/findings', '{replica}', seen_ns)
PARTITION BY toYYYYMM(day)
ORDER BY (job, uid, attempt, rank, found_ns, host);

CREATE TABLE IF NOT EXISTS rankscope.steps AS rankscope_template.steps
ENGINE = Distributed(rankscope, rankscope, steps_local, cityHash64(job, host));

CREATE TABLE IF NOT EXISTS rankscope.standstills AS rankscope_template.standstills
ENGINE = Distributed(rankscope, rankscope, standstills_local, cityHash64(job, host));

CREATE TABLE IF NOT EXISTS rankscope.findings AS rankscope_template.findings
ENGINE = Distributed(rankscope, rankscope, findings_local, cityHash64(job, host));

-- Else version 18 sends `day` to the shards, which refuse it.
ALTER TABLE rankscope.steps DROP COLUMN day;
ALTER TABLE rankscope.steps ADD COLUMN day Date ALIAS toDate(toDateTime(intDiv(start_ns, 1000000000)));
ALTER TABLE rankscope.standstills DROP COLUMN day;
ALTER TABLE rankscope.standstills ADD COLUMN day Date ALIAS toDate(toDateTime(intDiv(start_ns, 1000000000)));
ALTER TABLE rankscope.findings DROP COLUMN day;
ALTER TABLE rankscope.findings ADD COLUMN day Date ALIAS toDate(toDateTime(intDiv(found_ns, 1000000000)));

DROP DATABASE rankscope_template;
