# serve deploy deploy/ray.yaml
http_options:
  host: 0.0.0.0
  port: 8000
applications:
  - name: primserve
    import_path: primserve.ray_serve:build
    args:
      repository: /models
      flags: --poll 10
    deployments:
      - name: primserve
        # Also the number of a replica's threads.
        ray_actor_options: {num_cpus: 2}
        autoscaling_config: {min_replicas: 2, max_replicas: 8, target_ongoing_requests: 8}
