services:
  primserve:
    build:
      context: .
      args:
        - PRIMSERVE_COMMIT
    image: primserve
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    volumes:
      - ./models:/models:ro
    environment:
      - PRIMSERVE_GRPC_PORT=8001
      # Passed on from your shell, if it has them. Uploads and unloads need the admin key.
      - PRIMSERVE_API_KEY
      - PRIMSERVE_ADMIN_KEY
    # The shutdown delay, and then the time that open requests may take.
    stop_grace_period: 30s
    restart: unless-stopped
