apiVersion: v2
name: onggi
description: Mounts the right compiled model into pods, from one shared and verified copy per node
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
keywords: [model, csi, s3, inference]
