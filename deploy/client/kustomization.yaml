# Once in each namespace whose pods read the store. ../node includes it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
configMapGenerator:
  - name: onggi
    # Workloads and Jobs are applied separately, and find this by name.
    options:
      disableNameSuffixHash: true
    literals:
      - ONGGI_STORE=s3://models/onggi
      - ONGGI_PEERS=http://onggi-peers:7420
      - CACHE_MAX=100GiB
      # --cache-min-free, above the 10 to 15% at which the kubelet evicts pods. As a variable it
      # does no harm to overlays that rewrite the arguments or keep an older image.
      - ONGGI_CACHE_MIN_FREE=20%
