apiVersion: 1
providers:
  - name: tritonq
    type: file
    options:
      path: /etc/grafana/dashboards
