{{- if not .Values.cleanup }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: sluice
  {{- with .Values.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      serviceAccountName: sluice
      {{- include "sluice.placement" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ include "sluice.agentAffinity" . }}
      dnsPolicy: Default
      enableServiceLinks: false
      # `flows`, `top` and `explain` find pods' network namespaces through their processes,
      # and --host-root is the root of the node's first process.
      hostPID: true
      containers:
        - name: sluice
          image: {{ include "sluice.image" . }}
          args:
            {{- include "sluice.args" . | nindent 12 }}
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
          resources: {{ toJson .Values.resources }}
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf, mountPropagation: Bidirectional}
            # Writable, so that `explain --probe` can join a pod's cgroup.
            - {name: cgroup, mountPath: /host/sys/fs/cgroup}
            - {name: kube-proxy, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: kubeadm, mountPath: /etc/kubeadm, readOnly: true}
            {{- if include "sluice.kubeletKubeconfig" . }}
            - {name: kubelet-kubeconfig, mountPath: /host/kubelet.conf, readOnly: true}
            {{- end }}
            {{- if .Values.masqueradeConfigMap }}
            - {name: masquerade, mountPath: /etc/ip-masq-agent, readOnly: true}
            {{- end }}
            {{- if .Values.podNetwork }}
            - {name: cni, mountPath: /etc/cni/net.d}
            {{- end }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: kube-proxy
          {{- with .Values.proxyConfigMap }}
          configMap: {name: {{ quote . }}, optional: true, items: [{key: config, path: config.conf}]}
          {{- else }}
          configMap: {name: kube-proxy, optional: true}
          {{- end }}
        - name: kubeadm
          configMap: {name: kubeadm-config, optional: true}
        {{- if include "sluice.kubeletKubeconfig" . }}
        - name: kubelet-kubeconfig
          hostPath: {path: {{ quote .Values.kubeletKubeconfig }}, type: File}
        {{- end }}
        {{- with .Values.masqueradeConfigMap }}
        - name: masquerade
          configMap: {name: {{ quote . }}, optional: true}
        {{- end }}
        {{- if .Values.podNetwork }}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
