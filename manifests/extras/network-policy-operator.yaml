# For the operator's namespace, if it denies traffic by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shunter-operator
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: shunter-operator}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: health, protocol: TCP}]
    - from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: [{key: shunter/trainjob, operator: Exists}]
      ports: [{port: progress, protocol: TCP}]
  egress:
    # The API server, which no selector can name.
    - ports: [{port: 443, protocol: TCP}, {port: 6443, protocol: TCP}]
    # DNS, for a cluster that gives its API server by name.
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
