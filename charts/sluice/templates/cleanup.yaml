{{- if or .Values.cleanup .Values.migrationCleanup }}
{{- $nodes := .Values.nodeSelector | default dict }}
{{- if .Values.cleanup }}
{{- include "sluice.guardCleanup" . }}
{{- else if include "sluice.byLabel" . }}
{{- $nodes = merge (dict "sluice.io/active" "false") $nodes }}
{{- else }}
{{- fail "migrationCleanup needs takeover=label, which takes the agent off those nodes. Is --reuse-values missing?" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice-cleanup
  namespace: {{ .Release.Namespace }}
  labels:
    app.kubernetes.io/name: sluice-cleanup
  {{- with .Values.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice-cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice-cleanup
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      {{- include "sluice.placement" . | nindent 6 }}
      nodeSelector: {{ toJson $nodes }}
      affinity: {{ include "sluice.affinity" (dict "Values" .Values) }}
      initContainers:
        - name: cleanup
          image: {{ include "sluice.image" . }}
          args: [cleanup, --cni-config-dir=/etc/cni/net.d]
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: cni, mountPath: /etc/cni/net.d}
      containers:
        - name: done
          image: {{ .Values.pauseImage }}
      volumes:
        - name: bpffs
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cni
          hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}
{{- end }}
