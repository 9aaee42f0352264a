# For EKS with the VPC CNI, which does its own masquerading. Settings come from the ConfigMap kube-proxy-config.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --masquerade=off
      # Ignore the kubeconfig that the settings name: it is in another ConfigMap, which may be deleted first.
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --kubeconfig=
      - {op: test, path: /spec/template/spec/volumes/2/name, value: kube-proxy}
      - op: replace
        path: /spec/template/spec/volumes/2/configMap
        value: {name: kube-proxy-config, optional: true, items: [{key: config, path: config.conf}]}
