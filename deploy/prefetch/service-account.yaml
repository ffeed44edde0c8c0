# For workload identity: give it the same role as onggi-store-reader.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: onggi-store-prefetcher
automountServiceAccountToken: false
