# BERT-Large on a v6e-16 (four hosts) in GKE. Needs the JobSet controller, a node pool of that topology, and a
# Kubernetes service account that may write to the bucket. Replace IMAGE (see Dockerfile) and BUCKET, then:
#   kubectl apply --filename launch/gke.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: bertjax
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool  # All hosts on one slice.
spec:
  failurePolicy:
    maxRestarts: 50  # Over the whole run: Kubernetes cannot see whether a restart made progress.
    rules:
      # The pod policy below picks out real failures. Any other failed Job restarts all hosts, which then resume.
      - action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 1
      template:
        spec:
          parallelism: 4  # One pod a host.
          completions: 4
          completionMode: Indexed
          backoffLimit: 0  # A host cannot rejoin by itself.
          podFailurePolicy:
            rules:  # The first that matches applies.
              # A preempted or evicted pod is worth retrying, whatever its exit code.
              - action: Count
                onPodConditions:
                  - type: DisruptionTarget
                    status: "True"
              # 75 is the trainer's "try again", and 143 a SIGTERM that came before its handler.
              - action: FailJob
                onExitCodes:
                  containerName: trainer
                  operator: NotIn
                  values: [75, 143]
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: bertjax
              terminationGracePeriodSeconds: 300  # Time to save a checkpoint, where the node allows it.
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: trainer
                  image: IMAGE
                  args:
                    - train
                    - --config=configs/large.py
                    - --workdir=gs://BUCKET/large
                    - --config.data.corpus=gs://BUCKET/corpus
                  ports:
                    - containerPort: 8471  # The TPU runtime.
                    - containerPort: 8482  # JAX's coordinator.
                  resources:
                    limits:
                      google.com/tpu: 4
