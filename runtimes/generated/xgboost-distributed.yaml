# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: xgboost-distributed
  labels:
    trainer.kubeflow.org/framework: xgboost
    shunter/default-resources: "true"
  # An eviction restarts the job, and a failure of its code ends it.
  annotations: {shunter/max-restarts: "0"}
spec:
  mlPolicy:
    numNodes: 1
    xgboost: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
                shunter/default-user: "true"
            spec:
              backoffLimit: 0
              template:
                spec:
                  restartPolicy: Never
                  securityContext:
                    runAsNonRoot: true
                    fsGroupChangePolicy: OnRootMismatch
                    seccompProfile: {type: RuntimeDefault}
                  volumes:
                    - {name: home, emptyDir: {}}
                  containers:
                    - name: node
                      image: localhost/shunter-xgboost:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 1, memory: 2Gi}
                        limits: {cpu: 8, memory: 32Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
