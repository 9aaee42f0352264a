apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: sluice
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
    spec:
      serviceAccountName: sluice
      priorityClassName: system-node-critical
      hostNetwork: true
      # `flows`, `top` and `explain` find pods' network namespaces through their processes,
      # and --host-root is the root of the node's first process.
      hostPID: true
      # Cluster DNS is a Service, so it cannot help to find the API server.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      # EKS runs the proxy of Fargate and Auto Mode nodes itself. Components append to this one term.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
      tolerations:
        - operator: Exists
      containers:
        - name: sluice
          image: sluice
          args:
            - run
            - --config=/var/lib/kube-proxy/config.conf
            - --config-optional
            - --kubeadm-config=/etc/kubeadm/ClusterConfiguration
            - --host-root=/proc/1/root
            - --probe-bind-address=127.0.0.1:10266
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 10249
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 10266, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: 10266, path: /livez}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # No memory limit: the maps are charged to the container, and grow with the node's connections.
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # Bidirectional, so that a bpffs that the agent mounts is the node's and outlives the pod.
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            # Writable, so that `explain --probe` can join a pod's cgroup.
            - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: kubeadm, mountPath: /etc/kubeadm, readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: kube-proxy
          configMap: {name: kube-proxy, optional: true}
        - name: kubeadm
          configMap: {name: kubeadm-config, optional: true}
