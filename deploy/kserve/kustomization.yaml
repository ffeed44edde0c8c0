# Once in a cluster that has KServe. inference-service.yaml is an example to copy for each model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - storage-container.yaml
configurations:
  - image-field.yaml
