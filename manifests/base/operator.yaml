apiVersion: v1
kind: ServiceAccount
metadata:
  name: shunter-operator
  namespace: kubeflow-system
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shunter-operator
  namespace: kubeflow-system
  labels:
    app.kubernetes.io/name: shunter-operator
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: shunter-operator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shunter-operator
    spec:
      serviceAccountName: shunter-operator
      # The user is the image's 1000, or the one that OpenShift assigns.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: shunter-operator
      containers:
        - name: operator
          image: localhost/shunter-operator:0.1.0
          command: [shunter-operator]
          args:
            - --lease-namespace=$(POD_NAMESPACE)
            - --health-port=8081
            - --liveness-port=8082
            - --progress-url=https://shunter-operator.$(POD_NAMESPACE).svc:10443
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: health, containerPort: 8081}
            - {name: liveness, containerPort: 8082}
            - {name: progress, containerPort: 10443}
          startupProbe:
            httpGet: {path: /livez, port: liveness}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: liveness}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 192Mi}
            limits: {cpu: 1, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # Its TLS key passes through a file.
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 8Mi}
