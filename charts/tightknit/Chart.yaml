apiVersion: v2
name: tightknit
description: A topology-aware GPU scheduler, as device plugin, scheduler extender and gang controller
type: application
version: 0.1.0
appVersion: 0.1.0
# Scheduling gates, webhook conditions and the node's name in a ServiceAccount token.
kubeVersion: ">=1.30.0-0"
