# Runs sluice only on nodes with the label sluice.io/canary=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/nodeSelector/sluice.io~1canary
        value: "true"
