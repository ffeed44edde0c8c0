# For workload identity: the only account whose role may delete from the store.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: onggi-store-collector
automountServiceAccountToken: false
