# Takes over only nodes with the label sluice.io/active=true, and leaves those with sluice.io/active=false.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --takeover=label
      - op: add
        path: /spec/template/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution/nodeSelectorTerms/0/matchExpressions/-
        value: {key: sluice.io/active, operator: NotIn, values: ["false"]}
