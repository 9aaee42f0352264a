# For networks that route pod addresses or masquerade by themselves, such as Calico with BGP.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --masquerade=off
