# Has the Prometheus Operator scrape the pods of daemonset.yaml. Add the labels by which your
# Prometheus selects its PodMonitors.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: shmd
  namespace: shmd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shmd
  podMetricsEndpoints:
    - port: metrics
      # The alerts and the dashboard select by this job, and name a node by its instance.
      relabelings:
        - targetLabel: job
          replacement: shmd
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_node_name]
