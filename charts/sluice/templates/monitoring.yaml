{{- /* files/ holds copies from manifests/monitoring, because a chart cannot read outside itself. A test compares them. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- if not .Values.cleanup }}
{{- range $value, $file := dict "podMonitor" "files/pod-monitor.yaml" "rules" "files/alerts.yaml" }}
{{- if get $monitoring $value }}
{{- $object := $.Files.Get $file | fromYaml }}
{{- $_ := set $object.metadata "namespace" $.Release.Namespace }}
{{- $_ := merge $object.metadata.labels ($monitoring.labels | default dict) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: sluice-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict "grafana_dashboard" "1") ($monitoring.labels | default dict) | toJson }}
data:
  sluice.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
{{- end }}
