image:
  repository: localhost/sluice
  # Empty means the chart's appVersion.
  tag: ""
imagePullSecrets: []

# URLs, as a list or comma-separated. Empty takes the address from the ConfigMap kube-proxy, or else from the kubelet's
# kubeconfig.
apiServer: ""
# That kubeconfig, if the node has it in an unusual place. Only its address is read, and not if apiServer is set.
kubeletKubeconfig: ""
# A list, or comma-separated. Empty takes it from the ConfigMap kube-proxy, or else from kubeadm-config.
clusterCIDR: ""
# A ConfigMap whose key `config` is a KubeProxyConfiguration, to read in place of kube-proxy. EKS has kube-proxy-config.
proxyConfigMap: ""

# auto takes a node once kube-proxy has stopped there. label also waits for sluice.io/active=true on the node, and
# takes the agent off nodes with sluice.io/active=false.
takeover: auto

# auto, ipv4, ipv6, all or "off". Empty means auto.
masquerade: ""
# A ConfigMap whose key `config` is an ip-masq-agent file.
masqueradeConfigMap: ""
# Write a CNI configuration, and keep routes to the pods of other nodes.
podNetwork: false
# More flags for `sluice run`.
extraArgs: []

nodeSelector:
  kubernetes.io/os: linux
# Each required node term also gets the chart's own conditions: not Fargate, not EKS Auto Mode, and that of takeover.
affinity: {}
tolerations:
  - operator: Exists
priorityClassName: system-node-critical
maxUnavailable: 1
# No memory limit: the maps are charged to the container, and grow with the node's connections.
resources:
  requests:
    cpu: 50m
    memory: 64Mi

# For the DaemonSet, and for its pods.
annotations: {}
podAnnotations: {}

monitoring:
  # For the Prometheus Operator. It opens port 10249, which has no authentication, on all of the node's addresses.
  podMonitor: false
  # A PrometheusRule with the alerts.
  rules: false
  # A ConfigMap labelled grafana_dashboard.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}

# Delete the agent, and run `sluice cleanup` on its nodes. Set it with `helm upgrade --reuse-values`.
cleanup: false
# With takeover: label, keep the agent, and run `sluice cleanup` on nodes with sluice.io/active=false.
migrationCleanup: false
pauseImage: registry.k8s.io/pause:3.10
