# docker compose up                    one server, on ports 8000 and 8001
# docker compose --profile scale up    also replicas behind port 8080, and Prometheus on 9090

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-server: &server
  <<: *locked
  build:
    context: .
    args:
      - PRIMSERVE_COMMIT
  command: [serve, /models, /uploads]
  volumes:
    - ./models:/models:ro
    - uploads:/uploads
    - home:/home/primserve
  # Each server takes its memory budget from this, and not from the whole machine.
  mem_limit: ${MEMORY_LIMIT:-4g}
  # The shutdown delay, and then the time that open HTTP and gRPC requests may take.
  stop_grace_period: 50s

# A variable without a value is passed on from your shell, if it has it.
services:
  primserve:
    <<: *server
    image: primserve
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    environment:
      - PRIMSERVE_GRPC_PORT=8001
      - PRIMSERVE_API_KEY
      - PRIMSERVE_ADMIN_KEY
    # For the files of a /v2 load, which are not stored.
    tmpfs: [/tmp]

  replica:
    <<: *server
    profiles: [scale]
    deploy:
      replicas: ${REPLICAS:-2}
    # No admin key: a change would reach only one of them. Each watches the repositories instead.
    environment:
      - PRIMSERVE_API_KEY
      - PRIMSERVE_POLL=5
      - PRIMSERVE_THREADS=${REPLICA_THREADS:-1}

  proxy:
    <<: *locked
    profiles: [scale]
    image: haproxy:2.6
    depends_on: [replica]
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro

  prometheus:
    <<: *locked
    profiles: [scale]
    image: prom/prometheus:v2.53.0
    ports:
      - 127.0.0.1:9090:9090
    environment:
      - PRIMSERVE_API_KEY
    # /metrics needs a key like any route, and Prometheus can take one only from a file.
    entrypoint:
      - sh
      - -c
      - echo "$${PRIMSERVE_API_KEY%% *}" >/tmp/key && exec prometheus
        --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    tmpfs: [/tmp]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

volumes:
  home:
  metrics:
  uploads:
