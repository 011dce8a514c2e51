# What `make k8s` renders the manifests beside this file with. They hold no password: see kustomization.yaml.
postgres:
  existingSecret: fanout
api:
  existingSecret: fanout
