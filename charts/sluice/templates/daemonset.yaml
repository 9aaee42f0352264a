{{- if not .Values.cleanup }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice
  namespace: {{ .Release.Namespace }}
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
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
    spec:
      serviceAccountName: sluice
      {{- include "sluice.placement" . | nindent 6 }}
      dnsPolicy: Default
      enableServiceLinks: false
      # `flows`, `top` and `explain` find pods' network namespaces through their processes.
      hostPID: true
      containers:
        - name: sluice
          image: {{ include "sluice.image" . }}
          args:
            - run
            - --config=/var/lib/kube-proxy/config.conf
            - --config-optional
            - --kubeadm-config=/etc/kubeadm/ClusterConfiguration
            {{- if not .Values.apiServer }}
            - --api-server-from=/host/kubelet.conf
            {{- end }}
            - --probe-bind-address=127.0.0.1:10266
            {{- with .Values.apiServer }}
            - --api-server={{ . }}
            {{- end }}
            {{- with .Values.clusterCIDR }}
            - --cluster-cidr={{ . }}
            {{- end }}
            {{- /* YAML reads a bare `off` as false. */}}
            {{- with toString .Values.masquerade | replace "false" "off" | replace "<nil>" "" }}
            - --masquerade={{ . }}
            {{- end }}
            {{- if .Values.masqueradeConfigMap }}
            - --masquerade-config=/etc/ip-masq-agent/config
            {{- end }}
            {{- if .Values.podNetwork }}
            - --pod-routes
            - --cni-config-dir=/etc/cni/net.d
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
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
            {{- if not .Values.apiServer }}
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
          configMap: {name: kube-proxy, optional: true}
        - name: kubeadm
          configMap: {name: kubeadm-config, optional: true}
        {{- if not .Values.apiServer }}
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
