# For Talos, through KubePrism. Change the cluster CIDR if Talos does not have its default.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --api-server=https://127.0.0.1:7445
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --cluster-cidr=10.244.0.0/16
