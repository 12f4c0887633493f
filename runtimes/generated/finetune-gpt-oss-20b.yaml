# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: finetune-gpt-oss-20b
  labels:
    trainer.kubeflow.org/framework: transformers
    shunter/default-resources: "true"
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
                  requests: {storage: 950Gi}
      replicatedJobs:
        - name: dataset-initializer
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer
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
                    - name: dataset-initializer
                      image: localhost/shunter-initializer:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 500m, memory: 512Mi}
                        limits: {cpu: 4, memory: 8Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                        - {name: STORAGE_URI, value: "hf://tatsu-lab/alpaca"}
                        - name: SHUNTER_DEFAULT_HF_TOKEN
                          valueFrom:
                            secretKeyRef: {name: hf-token, key: token, optional: true}
                      command: [python, -m, shunter_steps.initialize, dataset]
        - name: model-initializer
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: model-initializer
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
                    - name: model-initializer
                      image: localhost/shunter-initializer:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 500m, memory: 512Mi}
                        limits: {cpu: 4, memory: 8Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                        - {name: STORAGE_URI, value: "hf://openai/gpt-oss-20b"}
                        - name: SHUNTER_DEFAULT_HF_TOKEN
                          valueFrom:
                            secretKeyRef: {name: hf-token, key: token, optional: true}
                      command: [python, -m, shunter_steps.initialize, model]
        - name: prepare
          dependsOn:
            - {name: dataset-initializer, status: Complete}
            - {name: model-initializer, status: Complete}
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
                  securityContext:
                    runAsNonRoot: true
                    fsGroupChangePolicy: OnRootMismatch
                    seccompProfile: {type: RuntimeDefault}
                  volumes:
                    - {name: home, emptyDir: {}}
                  containers:
                    - name: node
                      image: localhost/shunter-trainer:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 16, memory: 192Gi}
                        limits: {nvidia.com/gpu: 8, memory: 384Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        - {name: initializer, mountPath: /workspace}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                        - name: SHUNTER_CPUS
                          valueFrom:
                            resourceFieldRef: {resource: requests.cpu}
                      # Defaults are in the command, because a job's args replace the runtime's.
                      command:
                        - torchrun
                        - -m
                        - shunter_steps.train
                        - global_batch_size=32
                        - parallel.expert=8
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
