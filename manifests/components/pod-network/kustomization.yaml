# For nodes on one link with no CNI but the standard plugins: sluice configures them and routes between nodes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: DaemonSet, name: sluice}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --pod-routes
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --cni-config-dir=/etc/cni/net.d
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: cni, mountPath: /etc/cni/net.d}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: cni, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
