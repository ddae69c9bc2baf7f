# A whole configuration for one node. In an existing Prometheus, copy the job and the rule file.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts and the dashboard expect this job name.
  - job_name: shmd
    static_configs:
      # One entry per node. To be scraped from another machine, a node needs metrics = ":9847".
      - targets: ["127.0.0.1:9847"]
