# For RKE2 with disable-kube-proxy. Change the cluster CIDR if RKE2 does not have its default.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --cluster-cidr=10.42.0.0/16
