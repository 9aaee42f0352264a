# Runs `sluice cleanup` only on nodes with the label sluice.io/active=false.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice-cleanup}
    patch: |-
      - op: add
        path: /spec/template/spec/nodeSelector/sluice.io~1active
        value: "false"
