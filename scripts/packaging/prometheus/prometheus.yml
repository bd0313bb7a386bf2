# For monitors that run with --metrics :9778.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rankscope
    static_configs:
      - targets: ["node0001:9778", "node0002:9778"]
