# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: trainium-distributed
  labels:
    trainer.kubeflow.org/framework: trainium
    shunter/default-resources: "true"
  # An eviction restarts the job, and a failure of its code ends it.
  annotations: {shunter/max-restarts: "0"}
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      volumeClaimPolicies:
        - templates:
            - metadata:
                name: initializer
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 100Gi}
      replicatedJobs:
        - name: prepare
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: prepare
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
                    - name: prepare
                      image: localhost/shunter-trainer-cpu:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 500m, memory: 1Gi}
                        limits: {cpu: 4, memory: 8Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                      command: [python, -m, shunter_steps.prepare]
        - name: node
          dependsOn:
            - {name: prepare, status: Complete}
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
                  nodeSelector: {node.kubernetes.io/instance-type: trn1.32xlarge}
                  securityContext:
                    runAsNonRoot: true
                    fsGroupChangePolicy: OnRootMismatch
                    seccompProfile: {type: RuntimeDefault}
                  volumes:
                    - {name: home, emptyDir: {}}
                  containers:
                    - name: node
                      image: localhost/shunter-trainium:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 96, memory: 448Gi}
                        limits: {aws.amazon.com/neuron: 16, vpc.amazonaws.com/efa: 8, cpu: 192, memory: 448Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                        - name: SHUNTER_CPUS
                          valueFrom:
                            resourceFieldRef: {resource: requests.cpu}
        - name: exporter
          dependsOn:
            - {name: node, status: Complete}
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: exporter
                shunter/default-user: "true"
            spec:
              backoffLimit: 3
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
                    - name: exporter
                      image: localhost/shunter-trainer-cpu:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 500m, memory: 2Gi}
                        limits: {cpu: 4, memory: 16Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                      command: [python, -m, shunter_steps.export]
