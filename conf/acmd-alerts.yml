# Prometheus alert rules for acmd. They assume that its scrape job is called "acmd".
#
# A fault of the fabric shows on every node at once, so it raises one alert, which counts the nodes. If you scrape
# several fabrics, give their targets a label called "fabric", and you get one alert for each.
groups:
  - name: acmd
    rules:
      - record: acmd:port_lost
        expr: acmd_port_up == 0 and max_over_time(acmd_port_up[1d]) == 1
      - record: acmd:nodes_with_port_lost
        expr: count by (fabric) (group by (fabric, instance) (acmd:port_lost))
      # These have an alert already, and the other symptoms follow from that fault.
      - record: acmd:node_cut_off
        expr: group by (fabric, instance) (acmd:port_lost or min_over_time(acmd_sa_up[5m]) == 0)

      - alert: AcmdDown
        expr: up{job="acmd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "acmd on {{ $labels.instance }} does not answer; see systemctl status acmd"
      - alert: AcmdPortDown
        expr: acmd:port_lost and on (fabric) acmd:nodes_with_port_lost < 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} has gone down; see ibstat"
      - alert: AcmdManyPortsDown
        expr: acmd:nodes_with_port_lost >= 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have lost a port, as when a switch fails; acmd:port_lost lists them"
      - alert: AcmdSaSilent
        expr: count by (fabric) (group by (fabric, instance) (acmd_sa_up == 0))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The SA does not answer {{ $value }} node(s); see sminfo"
      - alert: AcmdSaOverloaded
        expr: >
          sum by (fabric) (
            rate(acmd_sa_resends_total[5m]) + rate(acmd_sa_busy_total[5m])
            unless on (fabric, instance) acmd:node_cut_off
          ) > 0.1 * sum by (fabric) (rate(acmd_sa_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The SA loses or defers over a tenth of the requests; see who asks with acmctl top"
      - alert: AcmdTurnsWorkAway
        expr: >
          count by (fabric) (
            increase(acmd_clients_refused_total[10m]) + increase(acmd_lookups_shed_total[10m]) > 0
            unless on (fabric, instance) acmd:node_cut_off
          )
        labels: {severity: warning}
        annotations:
          summary: "acmd has reached a limit on {{ $value }} node(s); see acmctl top there"
      - alert: AcmdDegraded
        expr: >
          count by (fabric) (
            acmd_warnings + acmd_critical_problems > 0
            unless on (fabric, instance) acmd:node_cut_off
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "acmd is degraded on {{ $value }} node(s); see acmctl status there"
      - alert: AcmdInternalError
        expr: count by (fabric) (increase(acmd_internal_errors_total[1h]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "acmd has outlived an error of its own on {{ $value }} node(s); please report the trace in its log"
