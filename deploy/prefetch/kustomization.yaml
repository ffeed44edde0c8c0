# Apart from the base, because a Job runs once and cannot be changed afterwards.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
  - job.yaml
