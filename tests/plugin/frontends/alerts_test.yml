# For `promtool test rules`. ALERTS lists all that fire, so each case also says which do not.
rule_files: [../../../scripts/packaging/prometheus/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a straggler alerts once, and the nodes that wait for it do not
    interval: 1m
    input_series:
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="j", uid="1", rank="3", cause="gc", verdict="slow"}', values: 90x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="j", uid="1", rank="none", cause="slow-communication", verdict="slow"}', values: 90x10}
      - {series: 'rankscope_finding_cost_seconds{instance="c", training_job="j", uid="1", rank="none", cause="slow-communication", verdict="slow"}', values: 90x10}
    alert_rule_test:
      - {eval_time: 1m, alertname: RankscopeRankSlow}
      - eval_time: 10m
        alertname: RankscopeRankSlow
        exp_alerts:
          - exp_labels: {instance: a, training_job: j, uid: 1, rank: 3, cause: gc, verdict: slow, severity: warning}
            exp_annotations:
              summary: "Rank 3 slows job j: gc"
              description: "It has cost 1m 30s. Run `rankscope why` on a."
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{alertname="RankscopeRankSlow"}', value: 1}]

  - name: with no rank to blame a job alerts once, whatever another user's job of that name has
    interval: 1m
    input_series:
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="j", uid="2", rank="0", cause="gc", verdict="slow"}', values: 9x10}
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="j", uid="1", rank="none", cause="io-wait", verdict="slow"}', values: 9x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="j", uid="1", rank="none", cause="unknown", verdict="slow"}', values: 9x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RankscopeRankSlow"}', value: 1}
          - {labels: '{alertname="RankscopeJobSlow"}', value: 1}

  - name: a hang alerts once, for its rank or else for its job
    interval: 1m
    input_series:
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="j", uid="1", rank="3", cause="blocked", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="j", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="k", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="k", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x10}
    promql_expr_test:
      - expr: count by (alertname, training_job) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="RankscopeRankHung", training_job="j"}', value: 1}
          - {labels: '{alertname="RankscopeJobHung", training_job="k"}', value: 1}

  - name: a blamed rank does not silence another job of the same name, on other nodes or on its own
    interval: 1m
    input_series:
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="apart", uid="1", rank="0", cause="blocked", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="apart", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_rank_running{instance="a", training_job="apart", uid="1", rank="0"}', values: 1x10}
      - {series: 'rankscope_steps_total{instance="a", training_job="apart", uid="1", rank="0"}', values: 9x10}
      - {series: 'rankscope_rank_running{instance="b", training_job="apart", uid="1", rank="0"}', values: 1x10}
      - {series: 'rankscope_steps_total{instance="b", training_job="apart", uid="1", rank="0"}', values: 9x10}
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="beside", uid="1", rank="0", cause="gc", verdict="slow"}', values: 9x10}
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="beside", uid="1", rank="none", cause="unknown", verdict="slow"}', values: 9x10}
      - {series: 'rankscope_rank_running{instance="a", training_job="beside", uid="1", rank="0"}', values: 2x10}
      - {series: 'rankscope_steps_total{instance="a", training_job="beside", uid="1", rank="0"}', values: 9x10}
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="moved", uid="1", rank="0", cause="blocked", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="moved", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x10}
      - {series: 'rankscope_rank_running{instance="a", training_job="moved", uid="1", rank="0"}', values: 1x10}
      - {series: 'rankscope_steps_total{instance="a", training_job="moved", uid="1", rank="0"}', values: 9x10}
      - {series: 'rankscope_rank_running{instance="b", training_job="moved", uid="1", rank="0"}', values: 0x10}
      - {series: 'rankscope_steps_total{instance="b", training_job="moved", uid="1", rank="0"}', values: 9x10}
      - {series: 'rankscope_rank_running{instance="launcher", training_job="moved", uid="1", rank="0"}', values: 1x10}
      - {series: 'rankscope_steps_total{instance="launcher", training_job="moved", uid="1", rank="0"}', values: 0x10}
    promql_expr_test:
      - expr: count by (alertname, training_job) (ALERTS{alertstate="firing", alertname=~"RankscopeJob.*"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="RankscopeJobHung", training_job="apart"}', value: 1}
          - {labels: '{alertname="RankscopeJobSlow", training_job="beside"}', value: 1}
          - {labels: '{alertname="RankscopeJobNameShared", training_job="apart"}', value: 1}
          - {labels: '{alertname="RankscopeJobNameShared", training_job="beside"}', value: 1}

  - name: a node that waits for a save on another raises no alert
    interval: 1m
    input_series:
      - {series: 'rankscope_job_paused{instance="a", training_job="j", uid="1"}', values: 1x9}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="j", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x9}
    promql_expr_test:
      - expr: *firing
        eval_time: 8m
        exp_samples: []

  - name: deaths on two nodes, and a third node that waits, are one alert
    interval: 1m
    input_series:
      - {series: 'rankscope_finding_cost_seconds{instance="a", training_job="j", uid="1", rank="3", cause="died", verdict="failed"}', values: 0x5}
      - {series: 'rankscope_finding_cost_seconds{instance="b", training_job="j", uid="1", rank="8", cause="died", verdict="failed"}', values: _ 0x4}
      - {series: 'rankscope_finding_cost_seconds{instance="c", training_job="j", uid="1", rank="none", cause="unknown", verdict="hung"}', values: 0+60x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: [{labels: '{alertname="RankscopeJobDied"}', value: 1}]

  - name: losses alert while they are new, even those before the first scrape
    interval: 1m
    input_series:
      - {series: 'rankscope_lost_records_total{instance="growing", rank="0"}', values: 0x17 5x5}
      - {series: 'rankscope_lost_records_total{instance="growing", rank="1"}', values: 0x17 5x5}
      - {series: 'rankscope_lost_records_total{instance="new", rank="0"}', values: _x17 5x5}
      - {series: 'rankscope_lost_records_total{instance="old", rank="0"}', values: 5x22}
      - {series: 'rankscope_lost_records_total{instance="none", rank="0"}', values: _x17 0x5}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RankscopeRecordsLost", instance="growing"}', value: 1}
          - {labels: '{alertname="RankscopeRecordsLost", instance="new"}', value: 1}

  - name: monitors in trouble alert, and a restart or another exporter does not
    interval: 1m
    input_series:
      - {series: 'up{job="rankscope", instance="never"}', values: 0x20}
      - {series: 'up{job="pods", instance="gone"}', values: 1x2 0x18}
      - {series: 'rankscope_build_info{job="pods", instance="gone"}', values: 1x2 stale}
      - {series: 'up{job="pods", instance="another"}', values: 0x20}
      - {series: 'up{job="rankscope", instance="restarted"}', values: 1x18 0 0}
      - {series: 'rankscope_kernel_events_available{instance="blind"}', values: 0x20}
      - {series: 'rankscope_kernel_events_available{instance="well"}', values: 1x20}
      - {series: 'rankscope_monitor_uptime_seconds{instance="stuck"}', values: 7x20}
      - {series: 'rankscope_monitor_uptime_seconds{instance="well"}', values: 0+60x20}
      - {series: 'rankscope_monitor_uptime_seconds{instance="young"}', values: _x20 3}
      - {series: 'rankscope_listed_ranks{instance="full"}', values: 4096x20}
      - {series: 'rankscope_listed_ranks{instance="well"}', values: 8x20}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="RankscopeMonitorDown", instance="never"}', value: 1}
          - {labels: '{alertname="RankscopeMonitorDown", instance="gone"}', value: 1}
          - {labels: '{alertname="RankscopeNoKernelEvents", instance="blind"}', value: 1}
          - {labels: '{alertname="RankscopeMetricsStale", instance="stuck"}', value: 1}
          - {labels: '{alertname="RankscopeTooManyRanks", instance="full"}', value: 1}

  - name: rows that cannot leave alert once for all nodes, and rows that are on their way do not
    interval: 1m
    input_series:
      - {series: 'rankscope_clickhouse_spooled_rows{instance="a"}', values: 9+9x30}
      - {series: 'rankscope_clickhouse_sent_rows_total{instance="a"}', values: 0+9x10 90x19}
      - {series: 'rankscope_clickhouse_dropped_rows_total{instance="a"}', values: 0x25 7x4}
      - {series: 'rankscope_clickhouse_spooled_rows{instance="b"}', values: 9+9x30}
      - {series: 'rankscope_clickhouse_sent_rows_total{instance="b"}', values: 0+9x10 90x19}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="RankscopeClickHouseBehind"}', value: 1}
          - {labels: '{alertname="RankscopeClickHouseRowsDropped"}', value: 1}
