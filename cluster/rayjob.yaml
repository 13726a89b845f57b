# A batch job on Kubernetes, with KubeRay 1.6 or later. Never launched: see docs/clusters.md.
# Build cluster/Dockerfile, replace each CHANGE_ME, then:  kubectl apply -f cluster/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayresume
spec:
  # retry.sh starts a dead driver again on the same cluster. If the head dies, backoffLimit does so on a new one.
  entrypoint: >-
    bash /opt/rayresume/cluster/retry.sh rayresume run
    --model meta-llama/Llama-3.3-70B-Instruct --max-model-len 8192 --max-new-tokens 512 --gpus-per-stage 1
    --replicas auto
    -i s3://CHANGE_ME/prompts.jsonl -o s3://CHANGE_ME/results.jsonl --run-dir s3://CHANGE_ME/runs/first
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600

  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 600}

    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}  # keeps stages off it
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          nodeSelector: {karpenter.sh/capacity-type: on-demand}  # or your cluster's label for that
          containers:
            - name: ray-head
              image: &image CHANGE_ME/rayresume
              envFrom: &secrets
                - secretRef: {name: rayresume}  # HF_TOKEN, and the bucket's keys unless the pods have a role
              env: &env
                - {name: RAYRESUME_STORE, value: s3://CHANGE_ME/rayresume}
                # A node counts as dead after 5 missed checks: about 15 s if it refuses them, and 40 s if it is silent.
                - {name: RAY_health_check_period_ms, value: "3000"}
                - {name: RAY_health_check_timeout_ms, value: "5000"}
                - {name: RAY_health_check_failure_threshold, value: "5"}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "4", memory: 8Gi}

    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams:
          resources: '"{\"accelerator_type:L40S\": 1}"'  # lets the stages be chosen before any GPU is here
        template:
          spec:
            nodeSelector: {karpenter.sh/capacity-type: spot, node.kubernetes.io/instance-type: g6e.2xlarge}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                envFrom: *secrets
                env: *env
                resources:
                  requests: {cpu: "6", memory: 48Gi, ephemeral-storage: 80Gi}
                  limits: {cpu: "7", memory: 48Gi, nvidia.com/gpu: 1}
