apiVersion: v2
name: cordon
description: Sandboxes for AI agents on each node, behind E2B's API
type: application
version: 0.1.0
kubeVersion: ">=1.30.0-0"
home: https://github.com/cordon/cordon
