# The volume that holds the runs. It has a file of its own, so that deleting the Job's file deletes no run.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trainer
spec:
  accessModes: [ReadWriteMany]  # all pods of a sharded run write to its folder
  resources:
    requests:
      storage: 200Gi  # change: room for the data, the caches and a few checkpoints
