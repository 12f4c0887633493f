apiVersion: v2
name: shunter
description: Train language models from one Kubeflow TrainJob
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
