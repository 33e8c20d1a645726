apiVersion: v2
name: launcher-populator
description: Keeps warm launcher Pods on GPU nodes for llm-d fast model actuation
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.31.0-0"
