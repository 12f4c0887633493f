# Written by `make generate`. Edit runtimes/catalogue.yaml or a template instead.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: deepspeed-distributed
  labels:
    trainer.kubeflow.org/framework: deepspeed
    shunter/default-resources: "true"
  # An eviction restarts the job, and a failure of its code ends it.
  annotations: {shunter/max-restarts: "0"}
spec:
  mlPolicy:
    numNodes: 1
    mpi: {numProcPerNode: 1, mpiImplementation: OpenMPI, sshAuthMountPath: /etc/mpi-ssh, runLauncherAsNode: true}
  template:
    spec:
      successPolicy: {operator: All, targetReplicatedJobs: [launcher]}
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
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
                      image: localhost/shunter-deepspeed:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 1, memory: 2Gi}
                        limits: {cpu: 8, memory: 32Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        # Kubeflow's SDK writes its script there.
                        - {name: home, mountPath: /home/mpiuser}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                      # sshd would give the ranks none of the container's variables.
                      command:
                        - sh
                        - -c
                        - |
                          (umask 077; export -p >/dev/shm/environment)
                          "`PATH=$PATH:/usr/sbin command -v sshd`" -De -f /dev/null -p 2222 -h /etc/mpi-ssh/id_rsa \
                            -o AuthorizedKeysFile=/etc/mpi-ssh/authorized_keys -o StrictModes=no -o PidFile=none \
                            -o AuthenticationMethods=publickey -o DisableForwarding=yes -o LogLevel=ERROR \
                            -o 'ForceCommand=. /dev/shm/environment; eval "$SSH_ORIGINAL_COMMAND"' &
                          trap 'exit 143' TERM # sshd's own status would be 0, and count as a success
                          wait $!
                      readinessProbe: {tcpSocket: {port: 2222}, periodSeconds: 2}
        - name: launcher
          dependsOn:
            - {name: node, status: Ready}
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
                      image: localhost/shunter-deepspeed:0.1.0
                      workingDir: /home/shunter
                      securityContext:
                        allowPrivilegeEscalation: false
                        capabilities: {drop: [ALL]}
                      resources:
                        requests: {cpu: 1, memory: 2Gi}
                        limits: {cpu: 8, memory: 32Gi}
                      volumeMounts:
                        - {name: home, mountPath: /home/shunter}
                        # Kubeflow's SDK writes its script there.
                        - {name: home, mountPath: /home/mpiuser}
                      env:
                        - {name: HOME, value: /home/shunter}
                        - {name: USER, value: shunter}
                        # A worker then needs no agent of its own, to start further workers.
                        - {name: OMPI_MCA_plm_rsh_no_tree_spawn, value: "1"}
                        - {name: PRTE_MCA_plm_ssh_no_tree_spawn, value: "1"}
                        - name: OMPI_MCA_plm_rsh_agent
                          value: ssh -F /dev/null -p 2222 -i /etc/mpi-ssh/id_rsa -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR
                        - name: PRTE_MCA_plm_ssh_agent
                          value: ssh -F /dev/null -p 2222 -i /etc/mpi-ssh/id_rsa -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR
                        # Each pod would bind its ranks to the machine's first cores.
                        - {name: OMPI_MCA_hwloc_base_binding_policy, value: none}
                        - {name: PRTE_MCA_hwloc_default_binding_policy, value: none}
