# Rendered from helm/fanout by `make k8s`. Create the Secret once, then apply:
#   kubectl create secret generic fanout --from-literal=password="$(openssl rand -hex 20)" --from-literal=token="$(openssl rand -hex 20)"
#   kubectl apply -k k8s
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - api.yaml
  - postgres.yaml
  - sweeper.yaml
  - workers.yaml
images:
  # Your image goes in newName and newTag.
  - name: fanout
    newName: fanout
