# For the monitors of kubernetes/daemonset.yaml. Prometheus needs the right to list and watch the pods
# of their namespace, and a copy of the Secret rankscope-metrics in its own, mounted as below.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: rankscope
    authorization:
      credentials_file: /etc/prometheus/secrets/rankscope-metrics/token
    kubernetes_sd_configs:
      - role: pod
        # Only this namespace: a tenant could give a pod the same label, and be sent the token.
        namespaces:
          names: [rankscope]
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: rankscope;metrics
        action: keep
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
