# A run on two nodes with four GPUs each: kubectl apply -f launch/kubernetes.yaml
# Change the lines that are marked, and see docs/clusters.md for the rest.
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None  # gives each pod a name, such as trainer-0.trainer
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: trainer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2  # change: the number of nodes, here, in the next line and in PET_NNODES
  parallelism: 2
  backoffLimit: 12  # a crash fails every pod, and each of them counts
  podReplacementPolicy: Failed  # a new pod waits until the old one has saved
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction is not the run's fault
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: Ignore  # the run is saved and unfinished
        onExitCodes: {containerName: trainer, operator: In, values: [75]}
      - action: FailJob  # a mistake in the config or the data would only come again
        onExitCodes: {containerName: trainer, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      subdomain: trainer
      shareProcessNamespace: true  # as process 1, Python would ignore a signal that comes while it starts
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600  # for a step, a save and the upload to run.mirror
      containers:
        - name: trainer
          image: ddp-trainer:0.1.0  # change: where you have pushed the image of launch/Dockerfile
          command: [python, -m, trainer.runtime.torchrun, -m, --, trainer]
          args:  # change: your job's overrides
            - experiment=mnist
            - run.dir=runs/a
          workingDir: /work
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: gpu}
            - {name: PET_MASTER_ADDR, value: trainer-0.trainer}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HOME, value: /work}  # the pods share the caches and the key that signs their messages
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests: {cpu: 16, memory: 64Gi}  # change
            limits: {nvidia.com/gpu: 4}  # change: the GPUs of one node
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: trainer}  # see kubernetes-volume.yaml
        - name: shared-memory  # a container has 64 MB, which is too little for NCCL and the loader's workers
          emptyDir: {medium: Memory}
