# Prometheus alert rules for acmd. They assume that its scrape job is called "acmd".
groups:
  - name: acmd
    rules:
      - alert: AcmdDown
        expr: up{job="acmd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "acmd on {{ $labels.instance }} does not answer; see systemctl status acmd"
      - alert: AcmdPortDown
        expr: acmd_port_up == 0 and max_over_time(acmd_port_up[1d]) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} has gone down; see ibstat"
      - alert: AcmdSaSilent
        expr: acmd_sa_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The SA does not answer {{ $labels.instance }}; see sminfo"
      - alert: AcmdSaOverloaded
        expr: rate(acmd_sa_resends_total[5m]) + rate(acmd_sa_busy_total[5m]) > 0.1 * rate(acmd_sa_requests_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The SA loses or defers over a tenth of the requests from {{ $labels.instance }}"
      - alert: AcmdTurnsWorkAway
        expr: increase(acmd_clients_refused_total[10m]) + increase(acmd_lookups_shed_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "acmd on {{ $labels.instance }} has reached a limit; see acmctl top"
      - alert: AcmdDegraded
        expr: acmd_warnings + acmd_critical_problems > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "acmd on {{ $labels.instance }} is degraded; see acmctl status"
