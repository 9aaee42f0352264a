apiServer: {}
apiVersion: kubeadm.k8s.io/v1beta4
caCertificateValidityPeriod: 87600h0m0s
certificateValidityPeriod: 8760h0m0s
certificatesDir: /etc/kubernetes/pki
clusterName: kubernetes
controllerManager:
  extraArgs:
  - name: leader-elect
    value: "false"
dns:
  imageTag: v1.8.4
encryptionAlgorithm: ECDSA-P256
etcd:
  local:
    dataDir: /var/lib/etcd
    imageTag: 3.4.16-0
imageRepository: registry.k8s.io
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking:
  dnsDomain: cluster.local
  podSubnet: 10.244.0.0/16,fd00:10:244::/56
  serviceSubnet: 10.96.0.0/16,fd00:96::/112
proxy: {}
scheduler:
  extraArgs:
  - name: leader-elect
    value: "false"
