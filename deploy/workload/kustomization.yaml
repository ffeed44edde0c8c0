# Once for each model, in a namespace that has ../client or ../node. Give each overlay its own
# namePrefix and selector label.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - engine.yaml
configMapGenerator:
  # The name carries a hash, so a new request rolls the Deployment.
  - name: onggi-request
    files:
      - request.yaml
    literals:
      - candidates=llama/*
