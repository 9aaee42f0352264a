{{/*
`helm upgrade --set cleanup=true` without --reuse-values resets every other value. It would delete the agent, and put
in its place a cleanup that cannot pull its image or that runs on other nodes. So the values must still describe the
agent that is installed. `lookup` finds nothing under `helm template`.
*/}}
{{- define "sluice.guardCleanup" -}}
{{- with lookup "apps/v1" "DaemonSet" .Release.Namespace "sluice" }}
{{- $pod := .spec.template.spec }}
{{- $agent := first $pod.containers }}
{{- $lost := list }}
{{- if ne $agent.image (include "sluice.image" $) }}
{{- $lost = append $lost (print "image " $agent.image) }}
{{- end }}
{{- range $pod.imagePullSecrets }}
{{- if not (has . ($.Values.imagePullSecrets | default list)) }}
{{- $lost = append $lost (print "pull secret " .name) }}
{{- end }}
{{- end }}
{{- range $key, $_ := $pod.nodeSelector }}
{{- if not (hasKey ($.Values.nodeSelector | default dict) $key) }}
{{- $lost = append $lost (print "node selector " $key) }}
{{- end }}
{{- end }}
{{- if and $pod.affinity (not $.Values.affinity) (ne (toJson $pod.affinity) (include "sluice.agentAffinity" $)) }}
{{- $lost = append $lost "affinity" }}
{{- end }}
{{- /* Version 0.1.0 passed --api-server-from by default. */}}
{{- $args := append (include "sluice.args" $ | fromYamlArray) "--api-server-from=/host/kubelet.conf" }}
{{- range $agent.args }}
{{- if not (or (has . $args) (eq . "--host-root=/proc/1/root")) }}
{{- $lost = append $lost (print "flag " .) }}
{{- end }}
{{- end }}
{{- with $lost }}
{{- fail (printf "cleanup=true deletes the agent, and these values lack its %s. Add --reuse-values. If the difference is meant, delete the DaemonSet sluice first." (join ", " .)) }}
{{- end }}
{{- end }}
{{- end }}
