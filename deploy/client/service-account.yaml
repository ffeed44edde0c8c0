# For workload identity: give it a role that may read the store.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: onggi-store-reader
automountServiceAccountToken: false
