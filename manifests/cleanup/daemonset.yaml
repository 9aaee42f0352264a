apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice-cleanup
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice-cleanup
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice-cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice-cleanup
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      # As for the agent.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          image: sluice
          args: [cleanup, --cni-config-dir=/etc/cni/net.d]
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cni, mountPath: /etc/cni/net.d}
      # A pod is ready once its node is clean.
      containers:
        - name: done
          image: registry.k8s.io/pause:3.10
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
