apiVersion: v2
name: fanout
description: Run one operation over N items across many pods, on Postgres alone.
type: application
version: 0.3.0
appVersion: 0.3.0
# For a disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
keywords: [batch, queue, dramatiq, postgres]
