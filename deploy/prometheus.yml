# Scrapes each container of docker-compose.yml by its own address, since each has its own counters.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: primserve
    authorization:
      credentials_file: /tmp/key
    dns_sd_configs:
      - names: [primserve, replica]
        type: A
        port: 8000
    relabel_configs:
      - source_labels: [__meta_dns_name]
        target_label: service
