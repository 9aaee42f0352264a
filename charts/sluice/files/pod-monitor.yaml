apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  # The alerts and the dashboard look for job="sluice", and take `instance` for the node's name.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
