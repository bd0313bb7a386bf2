# A job's fault shows on all its nodes: with a rank where that rank runs, and with rank="none" where
# the ranks only wait for it. So these rules alert once for a blamed rank, or once for a job.
groups:
  - name: rankscope-jobs
    rules:
      # Above 1, several jobs have the name, and a rank that is blamed may be the other job's.
      - record: rankscope:running_per_rank:max
        expr: |
          max by (training_job, uid) (
            sum by (job, training_job, uid, rank) (rankscope_rank_running and rankscope_steps_total > 0)
          )

      - alert: RankscopeJobNameShared
        expr: rankscope:running_per_rank:max > 1
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "Several running jobs are named {{ $labels.training_job }}"
          description: "Their metrics are mixed. Give each its own RANKSCOPE_JOB."

      - alert: RankscopeRankSlow
        expr: rankscope_finding_cost_seconds{verdict="slow", rank!="none"}
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Rank {{ $labels.rank }} slows job {{ $labels.training_job }}: {{ $labels.cause }}"
          description: "It has cost {{ $value | humanizeDuration }}. Run `rankscope why` on {{ $labels.instance }}."

      - alert: RankscopeJobSlow
        expr: |
          max by (training_job, uid) (rankscope_finding_cost_seconds{verdict="slow", rank="none"})
            unless on (training_job, uid) (
              rankscope_finding_cost_seconds{rank!="none"}
                unless on (training_job, uid) rankscope:running_per_rank:max > 1
            )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.training_job }} is slow, and no node blames a rank"
          description: "It has cost {{ $value | humanizeDuration }}. Look at what all ranks share, and for a node with no monitor."

      - alert: RankscopeRankHung
        expr: rankscope_finding_cost_seconds{verdict="hung", rank!="none"}
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Rank {{ $labels.rank }} hangs job {{ $labels.training_job }}: {{ $labels.cause }}"
          description: "No step for {{ $value | humanizeDuration }}. Run `rankscope why` on {{ $labels.instance }}."

      - alert: RankscopeJobHung
        expr: |
          max by (training_job, uid) (rankscope_finding_cost_seconds{verdict="hung", rank="none"})
            unless on (training_job, uid) (
              rankscope_finding_cost_seconds{verdict!="slow", rank!="none"}
                unless on (training_job, uid) rankscope:running_per_rank:max > 1
            )
            unless on (training_job, uid) rankscope_job_paused
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.training_job }} hangs, and no node blames a rank"
          description: "No step for {{ $value | humanizeDuration }}. Look at the network, and for a node that is down."

      # The other nodes' ranks soon die too, and each node blames its own first.
      - alert: RankscopeJobDied
        expr: count by (training_job, uid) (rankscope_finding_cost_seconds{verdict="failed"})
        labels:
          severity: critical
        annotations:
          summary: "A rank of job {{ $labels.training_job }} has died"
          description: "Deaths seen: {{ $value }}. `rankscope why` over the job's nodes names the first."

  - name: rankscope-monitors
    rules:
      # The second half is for a scrape job of another name.
      - alert: RankscopeMonitorDown
        expr: |
          up{job="rankscope"} == 0
            or (up == 0 and on (job, instance) last_over_time(rankscope_build_info[1d]))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The monitor on {{ $labels.instance }} does not answer"
          description: "Its jobs run on, unwatched. See `journalctl -u rankscope`."

      # The window must be longer than the monitors' `interval`.
      - alert: RankscopeMetricsStale
        expr: changes(rankscope_monitor_uptime_seconds[15m]) == 0 and rankscope_monitor_uptime_seconds offset 15m
        labels:
          severity: warning
        annotations:
          summary: "The metrics of {{ $labels.instance }} have not changed for 15 minutes"
          description: "The monitor answers, but adds no steps to its step table. See its log."

      - alert: RankscopeNoKernelEvents
        expr: rankscope_kernel_events_available == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The monitor on {{ $labels.instance }} has no kernel events"
          description: "It can name a slow rank, but few causes. `rankscope doctor` says what is missing."

      # increase() misses what a series has counted before its first sample.
      - alert: RankscopeRecordsLost
        expr: |
          sum by (job, instance) (
            (rankscope_lost_records_total unless rankscope_lost_records_total offset 10m)
              or increase(rankscope_lost_records_total[10m])
          ) > 0
          or sum by (job, instance) (
            (rankscope_lost_steps_total unless rankscope_lost_steps_total offset 10m)
              or increase(rankscope_lost_steps_total[10m])
          ) > 0
        labels:
          severity: info
        annotations:
          summary: "The monitor on {{ $labels.instance }} has lost records"
          description: "About {{ $value | humanize }} in 10 minutes. The Gap records of `rankscope trace --last 10m` say where."

      - alert: RankscopeTooManyRanks
        expr: rankscope_listed_ranks >= 4096
        labels:
          severity: warning
        annotations:
          summary: "New ranks on {{ $labels.instance }} get no metrics"
          description: "4,096 ranks have run there within 5 minutes. `rankscope ps` says whose."

      # These two are for all nodes together, as a server that is away fails them all.
      - alert: RankscopeClickHouseBehind
        expr: count(rankscope_clickhouse_spooled_rows > 0 and increase(rankscope_clickhouse_sent_rows_total[5m]) == 0)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} monitors cannot send their rows to ClickHouse"
          description: "The rows wait on disk while there is room. `rankscope doctor` on a node says why."

      - alert: RankscopeClickHouseRowsDropped
        expr: sum(increase(rankscope_clickhouse_dropped_rows_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Rows for ClickHouse have been dropped"
          description: "About {{ $value | humanize }} in 10 minutes. The monitors' logs say why."
