apiVersion: v2
name: elasticllm
description: An operator for LLM servers that change their tensor-parallel width while they serve
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
