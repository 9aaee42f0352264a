# Masquerades as ip-masq-agent's ConfigMap says.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --masquerade-config=/etc/ip-masq-agent/config
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: masquerade, mountPath: /etc/ip-masq-agent, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: masquerade, configMap: {name: ip-masq-agent, optional: true}}
