# A server on a standing cluster, such as that of aws.yaml. See docs/serving.md.
# Replace each CHANGE_ME, have RAYRESUME_API_KEY in the head's environment, then:  serve deploy cluster/serve.yaml
proxy_location: HeadOnly  # a proxy on a preempted node would take its streams with it
http_options:
  host: 127.0.0.1  # 0.0.0.0 lets other machines in, and needs a key
  port: 8000

applications:
  - name: rayresume
    import_path: rayresume.serve.deployment:build
    args:
      model: meta-llama/Llama-3.3-70B-Instruct
      run_dir: s3://CHANGE_ME/runs/server
      require_api_key: true  # without RAYRESUME_API_KEY on the head, the deployment fails
      keep_seconds: 3600
      settings: {replicas: 2, gpus_per_stage: 1, max_model_len: 8192, spares: 1}
      options: {max_new_tokens: 512}
