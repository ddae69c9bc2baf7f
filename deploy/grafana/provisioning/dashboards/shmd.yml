# For /etc/grafana/provisioning/dashboards/. Put shmd.json in the folder named below.
apiVersion: 1

providers:
  - name: shmd
    type: file
    options:
      path: /var/lib/grafana/dashboards/shmd
