# For /etc/grafana/provisioning/datasources/, if Grafana does not know your Prometheus yet.
apiVersion: 1

datasources:
  - name: shmd Prometheus
    uid: shmd-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape interval, from which Grafana derives $__rate_interval.
      timeInterval: 15s
