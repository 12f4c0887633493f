# Written by `make generate`. Edit sdk/shunter/api/ instead.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustertrainingruntimes.trainer.kubeflow.org
spec:
  group: trainer.kubeflow.org
  names:
    kind: ClusterTrainingRuntime
    listKind: ClusterTrainingRuntimeList
    plural: clustertrainingruntimes
    singular: clustertrainingruntime
  scope: Cluster
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A template for the TrainJobs of every namespace.
        required:
        - spec
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            required:
            - template
            type: object
            properties:
              mlPolicy:
                type: object
                properties:
                  numNodes:
                    maximum: 100000
                    minimum: 0
                    type: integer
                  torch:
                    type: object
                    properties:
                      envInjection:
                        type: object
                        properties:
                          targets:
                            items:
                              required:
                              - jobName
                              - containerNames
                              type: object
                              properties:
                                jobName:
                                  type: string
                                containerNames:
                                  items:
                                    type: string
                                  maxItems: 8
                                  minItems: 1
                                  type: array
                            maxItems: 16
                            type: array
                      numProcPerNode:
                        minimum: 1
                        pattern: ^(auto|cpu|gpu|[1-9][0-9]{0,5})$
                        x-kubernetes-int-or-string: true
                      elasticPolicy:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  mpi:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  jax:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  xgboost:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  flux:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
              podGroupPolicy:
                type: object
                properties:
                  coscheduling:
                    type: object
                    properties:
                      scheduleTimeoutSeconds:
                        default: 60
                        type: integer
                  volcano:
                    type: object
                    properties:
                      networkTopology:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
              template:
                required:
                - spec
                type: object
                properties:
                  metadata:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      name:
                        type: string
                      labels:
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        type: object
                        additionalProperties:
                          type: string
                  spec:
                    required:
                    - replicatedJobs
                    type: object
                    properties:
                      replicatedJobs:
                        items:
                          required:
                          - name
                          - template
                          type: object
                          properties:
                            name:
                              maxLength: 63
                              pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                              type: string
                            template:
                              required:
                              - spec
                              type: object
                              properties:
                                metadata:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    name:
                                      type: string
                                    labels:
                                      type: object
                                      additionalProperties:
                                        type: string
                                    annotations:
                                      type: object
                                      additionalProperties:
                                        type: string
                                spec:
                                  required:
                                  - template
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    template:
                                      required:
                                      - spec
                                      type: object
                                      properties:
                                        metadata:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            labels:
                                              type: object
                                              additionalProperties:
                                                type: string
                                            annotations:
                                              type: object
                                              additionalProperties:
                                                type: string
                                        spec:
                                          required:
                                          - containers
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            containers:
                                              items:
                                                required:
                                                - name
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  name:
                                                    type: string
                                                  image:
                                                    type: string
                                                  command:
                                                    items:
                                                      type: string
                                                    type: array
                                                  args:
                                                    items:
                                                      type: string
                                                    type: array
                                                  workingDir:
                                                    type: string
                                                  env:
                                                    items:
                                                      required:
                                                      - name
                                                      type: object
                                                      properties:
                                                        name:
                                                          minLength: 1
                                                          type: string
                                                        value:
                                                          type: string
                                                        valueFrom:
                                                          type: object
                                                          x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  envFrom:
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  ports:
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  resources:
                                                    type: object
                                                    properties:
                                                      requests:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      limits:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      claims:
                                                        items:
                                                          type: object
                                                          x-kubernetes-preserve-unknown-fields: true
                                                        type: array
                                                  volumeMounts:
                                                    items:
                                                      required:
                                                      - name
                                                      - mountPath
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        name:
                                                          type: string
                                                        mountPath:
                                                          type: string
                                                        subPath:
                                                          type: string
                                                    type: array
                                                  securityContext:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                              minItems: 1
                                              type: array
                                            initContainers:
                                              items:
                                                required:
                                                - name
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  name:
                                                    type: string
                                                  image:
                                                    type: string
                                                  command:
                                                    items:
                                                      type: string
                                                    type: array
                                                  args:
                                                    items:
                                                      type: string
                                                    type: array
                                                  workingDir:
                                                    type: string
                                                  env:
                                                    items:
                                                      required:
                                                      - name
                                                      type: object
                                                      properties:
                                                        name:
                                                          minLength: 1
                                                          type: string
                                                        value:
                                                          type: string
                                                        valueFrom:
                                                          type: object
                                                          x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  envFrom:
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  ports:
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    type: array
                                                  resources:
                                                    type: object
                                                    properties:
                                                      requests:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      limits:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      claims:
                                                        items:
                                                          type: object
                                                          x-kubernetes-preserve-unknown-fields: true
                                                        type: array
                                                  volumeMounts:
                                                    items:
                                                      required:
                                                      - name
                                                      - mountPath
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        name:
                                                          type: string
                                                        mountPath:
                                                          type: string
                                                        subPath:
                                                          type: string
                                                    type: array
                                                  securityContext:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                              type: array
                                            volumes:
                                              items:
                                                required:
                                                - name
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  name:
                                                    type: string
                                                  persistentVolumeClaim:
                                                    required:
                                                    - claimName
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      claimName:
                                                        type: string
                                              type: array
                                            restartPolicy:
                                              enum:
                                              - Never
                                              - OnFailure
                                              type: string
                                            nodeSelector:
                                              type: object
                                              additionalProperties:
                                                type: string
                                            tolerations:
                                              items:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  key:
                                                    type: string
                                              type: array
                                            affinity:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                nodeAffinity:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                podAffinity:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    requiredDuringSchedulingIgnoredDuringExecution:
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      type: array
                                                    preferredDuringSchedulingIgnoredDuringExecution:
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      type: array
                                                podAntiAffinity:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    requiredDuringSchedulingIgnoredDuringExecution:
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      type: array
                                                    preferredDuringSchedulingIgnoredDuringExecution:
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                      type: array
                                            securityContext:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                    parallelism:
                                      minimum: 0
                                      type: integer
                                    completions:
                                      minimum: 0
                                      type: integer
                                    backoffLimit:
                                      minimum: 0
                                      type: integer
                                    completionMode:
                                      enum:
                                      - Indexed
                                      - NonIndexed
                                      type: string
                            replicas:
                              default: 1
                              maximum: 1000
                              minimum: 0
                              type: integer
                            groupName:
                              default: default
                              maxLength: 63
                              pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                              type: string
                            dependsOn:
                              items:
                                required:
                                - name
                                - status
                                type: object
                                properties:
                                  name:
                                    type: string
                                  status:
                                    enum:
                                    - Complete
                                    - Ready
                                    type: string
                              maxItems: 5
                              type: array
                              x-kubernetes-list-map-keys:
                              - name
                              x-kubernetes-list-type: map
                        maxItems: 100
                        minItems: 1
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      network:
                        type: object
                        properties:
                          enableDNSHostnames:
                            type: boolean
                          publishNotReadyAddresses:
                            type: boolean
                          subdomain:
                            maxLength: 63
                            pattern: ^[a-z]([-a-z0-9]*[a-z0-9])?$
                            type: string
                      coordinator:
                        required:
                        - replicatedJob
                        type: object
                        properties:
                          replicatedJob:
                            type: string
                          jobIndex:
                            default: 0
                            minimum: 0
                            type: integer
                          podIndex:
                            default: 0
                            minimum: 0
                            type: integer
                      startupPolicy:
                        type: object
                        properties:
                          startupPolicyOrder:
                            default: AnyOrder
                            enum:
                            - AnyOrder
                            - InOrder
                            type: string
                      successPolicy:
                        type: object
                        properties:
                          operator:
                            default: All
                            enum:
                            - All
                            - Any
                            type: string
                          targetReplicatedJobs:
                            items:
                              type: string
                            type: array
                      failurePolicy:
                        type: object
                        properties:
                          maxRestarts:
                            default: 0
                            minimum: 0
                            type: integer
                          restartStrategy:
                            default: Recreate
                            enum:
                            - Recreate
                            - BlockingRecreate
                            - InPlaceRestart
                            type: string
                          rules:
                            items:
                              required:
                              - action
                              type: object
                              properties:
                                name:
                                  maxLength: 128
                                  pattern: ^([A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?)?$
                                  type: string
                                action:
                                  enum:
                                  - FailJobSet
                                  - RestartJobSet
                                  - RestartJobSetAndIgnoreMaxRestarts
                                  - RestartJob
                                  - RestartJobAndIgnoreMaxRestarts
                                  type: string
                                targetReplicatedJobs:
                                  items:
                                    type: string
                                  type: array
                                onJobFailureReasons:
                                  items:
                                    enum:
                                    - BackoffLimitExceeded
                                    - DeadlineExceeded
                                    - FailedIndexes
                                    - MaxFailedIndexesExceeded
                                    - PodFailurePolicy
                                    type: string
                                  type: array
                                onJobFailureMessagePatterns:
                                  items:
                                    type: string
                                  type: array
                            type: array
                      volumeClaimPolicies:
                        items:
                          type: object
                          properties:
                            templates:
                              items:
                                required:
                                - metadata
                                - spec
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  metadata:
                                    required:
                                    - name
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      labels:
                                        type: object
                                        additionalProperties:
                                          type: string
                                      annotations:
                                        type: object
                                        additionalProperties:
                                          type: string
                                  spec:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      accessModes:
                                        items:
                                          type: string
                                        type: array
                                      resources:
                                        type: object
                                        properties:
                                          requests:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                          limits:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                          claims:
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                            type: array
                              maxItems: 50
                              type: array
                            retentionPolicy:
                              type: object
                              properties:
                                whenDeleted:
                                  default: Delete
                                  enum:
                                  - Delete
                                  - Retain
                                  type: string
                        maxItems: 50
                        type: array
                      ttlSecondsAfterFinished:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                      suspend:
                        type: boolean
                      managedBy:
                        type: string
