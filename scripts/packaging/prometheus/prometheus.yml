# For monitors that run with --metrics :9778 and --metrics-token-file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rankscope
    authorization:
      credentials_file: rankscope-token # a copy of the monitors' file, beside this one
    static_configs:
      - targets: ["node0001:9778", "node0002:9778"]
