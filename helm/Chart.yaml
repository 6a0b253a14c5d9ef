apiVersion: v2
name: ctrserve
description: Click-through-rate models on Triton Inference Server, with an exact embedding cache
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0" # for the preStop sleep action
