# For a namespace that denies traffic by default:  kubectl apply -n NAMESPACE -f <this file>
# A policy cannot say "of the same job", so the pods of all jobs in the namespace can reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shunter-peers
spec:
  podSelector:
    matchExpressions: [{key: shunter/trainjob, operator: Exists}]
  policyTypes: [Ingress, Egress]
  # Every port: gloo and NCCL pick their own.
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: shunter/trainjob, operator: Exists}]
  egress:
    - to:
        - podSelector:
            matchExpressions: [{key: shunter/trainjob, operator: Exists}]
    # Reports of progress.
    - to:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: shunter-operator}
      ports: [{port: 10443, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shunter-downloads
spec:
  # Every step: prepare, the trainer and the exporter reach stores and trackers too.
  podSelector:
    matchExpressions: [{key: shunter/trainjob, operator: Exists}]
  policyTypes: [Egress]
  egress:
    # DNS. OpenShift's pods listen on 5353.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 5353, protocol: UDP}
        - {port: 5353, protocol: TCP}
    # The Hub, S3, STS, trackers and package indexes; then MinIO's and MLflow's usual ports.
    # Add the port of your proxy or server if it is another, here and in shunter-exports.
    - ports: [{port: 443, protocol: TCP}, {port: 9000, protocol: TCP}, {port: 5000, protocol: TCP}]
    # EKS Pod Identity's agent.
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}, {ipBlock: {cidr: "fd00:ec2::23/128"}}]
      ports: [{port: 80, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shunter-exports
spec:
  # The same for the helper pods that send or verify an export, which belong to no job.
  podSelector:
    matchExpressions: [{key: shunter/exporter, operator: Exists}]
  policyTypes: [Egress]
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        - {port: 5353, protocol: UDP}
        - {port: 5353, protocol: TCP}
    - ports: [{port: 443, protocol: TCP}, {port: 9000, protocol: TCP}, {port: 5000, protocol: TCP}]
    - to: [{ipBlock: {cidr: 169.254.170.23/32}}, {ipBlock: {cidr: "fd00:ec2::23/128"}}]
      ports: [{port: 80, protocol: TCP}]
