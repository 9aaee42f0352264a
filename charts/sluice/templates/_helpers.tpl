{{/* `helm upgrade --reuse-values` drops the defaults of values that the installed chart lacked, so any may be nil. */}}

{{- define "sluice.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* The agent's arguments, as a YAML list. `join` passes a string through. */}}
{{- define "sluice.args" -}}
- run
- --config=/var/lib/kube-proxy/config.conf
- --config-optional
- --kubeadm-config=/etc/kubeadm/ClusterConfiguration
{{- if include "sluice.kubeletKubeconfig" . }}
- --api-server-from=/host/kubelet.conf
{{- else }}
- --host-root=/proc/1/root
{{- end }}
- --probe-bind-address=127.0.0.1:10266
{{- with .Values.apiServer }}
- --api-server={{ join "," . }}
{{- end }}
{{- with .Values.clusterCIDR }}
- --cluster-cidr={{ join "," . }}
{{- end }}
{{- /* YAML reads a bare `off` as false. */}}
{{- with toString .Values.masquerade | replace "false" "off" | replace "<nil>" "" }}
- --masquerade={{ . }}
{{- end }}
{{- /* The kubeconfig that those settings name is not mounted. */}}
{{- if .Values.proxyConfigMap }}
- --kubeconfig=
{{- end }}
{{- if .Values.masqueradeConfigMap }}
- --masquerade-config=/etc/ip-masq-agent/config
{{- end }}
{{- if .Values.podNetwork }}
- --pod-routes
- --cni-config-dir=/etc/cni/net.d
{{- end }}
{{- if include "sluice.byLabel" . }}
- --takeover=label
{{- end }}
{{- if (.Values.monitoring).podMonitor }}
- --metrics-bind-address=0.0.0.0:10249
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* The node's file to mount, if any. */}}
{{- define "sluice.kubeletKubeconfig" -}}
{{ if not .Values.apiServer }}{{ .Values.kubeletKubeconfig | default "" }}{{ end }}
{{- end }}

{{- define "sluice.byLabel" -}}
{{ if eq (toString .Values.takeover) "label" }}true{{ end }}
{{- end }}

{{/*
The value `affinity` as JSON, with `conditions` added to it. A node needs to match only one term, so each gets them.
EKS runs the proxy of Fargate and Auto Mode nodes itself.
*/}}
{{- define "sluice.affinity" -}}
{{- $eks := dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate" "auto") }}
{{- $conditions := prepend (.conditions | default list) $eks }}
{{- $affinity := .Values.affinity | default dict | deepCopy }}
{{- $node := $affinity.nodeAffinity | default dict }}
{{- $terms := ($node.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms }}
{{- range $terms }}
{{- /* An empty term matches no node. */}}
{{- if or .matchExpressions .matchFields }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $conditions) }}
{{- end }}
{{- else }}
{{- $terms = list (dict "matchExpressions" $conditions) }}
{{- end }}
{{- $_ := set $node "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- set $affinity "nodeAffinity" $node | toJson }}
{{- end }}

{{- define "sluice.agentAffinity" -}}
{{- $conditions := list }}
{{- if include "sluice.byLabel" . }}
{{- $conditions = list (dict "key" "sluice.io/active" "operator" "NotIn" "values" (list "false")) }}
{{- end }}
{{- include "sluice.affinity" (dict "Values" .Values "conditions" $conditions) }}
{{- end }}

{{/* What the pods of the agent and of its cleanup have in common. */}}
{{- define "sluice.placement" -}}
priorityClassName: {{ .Values.priorityClassName }}
hostNetwork: true
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- end }}
