# Prometheus alert rules for acmd. They assume that its scrape job is called "acmd", and that node_exporter's, if you
# have one, is called "node".
#
# A fault of the fabric shows on every node at once, so it raises one alert, which counts the nodes. If you scrape
# several fabrics, give their targets a label called "fabric", and you get one alert for each.
groups:
  - name: acmd
    rules:
      # Ports that go down within three minutes of the first are taken to have one cause, and share the first one's
      # time. This is the time that a port gets if it goes down now.
      - record: acmd:outage_start
        expr: >
          max by (fabric) (acmd:port_down_since > time() - 180)
          or floor(vector(time())) * on () group_right () group by (fabric) (acmd_port_up)
      # This is 0 for an active port, and absent for a port that was never seen active, such as one with no cable.
      # The last line carries the value forward, so it lasts for as long as Prometheus tries to scrape the node.
      - record: acmd:port_down_since
        expr: >
          0 * (acmd_port_up == 1)
          or (acmd_port_up == 0 and last_over_time(acmd:port_down_since[1h]) == 0)
            + on (fabric) group_left () acmd:outage_start
          or last_over_time(acmd:port_down_since[1h]) and on (job, instance) up
      # The label "since" is the Unix time at which the port's outage began.
      - record: acmd:port_lost
        expr: count_values without () ("since", acmd:port_down_since > 0 and acmd_port_up == 0)
      - record: acmd:nodes_with_port_lost
        expr: count by (fabric, since) (group by (fabric, since, instance) (acmd:port_lost))
      # These nodes have an alert already, and their other symptoms follow from that fault.
      - record: acmd:node_cut_off
        expr: group by (fabric, instance) (acmd:port_lost or min_over_time(acmd_sa_up[5m]) == 0)
      # A scrape fails alike whether the daemon or the whole node is down. node_exporter tells the two apart.
      - record: acmd:scrape_failed
        expr: label_replace(up{job="acmd"} == 0, "host", "$1", "instance", "(.*?)(:[0-9]+)?")
      - record: acmd:node_up
        expr: label_replace(up{job="node"}, "host", "$1", "instance", "(.*?)(:[0-9]+)?")

      - alert: AcmdDown
        expr: acmd:scrape_failed and on (host) acmd:node_up == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "acmd on {{ $labels.instance }} does not answer, but the node does; see systemctl status acmd"
      - alert: AcmdUnreachable
        expr: count by (fabric) (acmd:scrape_failed unless on (host) acmd:node_up)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "acmd does not answer on {{ $value }} node(s), which may be off; acmd:scrape_failed lists them"
      - alert: AcmdPortDown
        expr: acmd:port_lost and on (fabric, since) acmd:nodes_with_port_lost < 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} has gone down; see ibstat"
      - alert: AcmdManyPortsDown
        expr: acmd:nodes_with_port_lost >= 4
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes lost a port together, as when a switch fails; acmd:port_lost lists them"
      - alert: AcmdSaSilent
        expr: count by (fabric) (group by (fabric, instance) (acmd_sa_up == 0))
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The SA does not answer {{ $value }} node(s); see sminfo"
      # An idle node does not ask the SA, so its acmd_sa_up may be hours old. acmctl check asks, and so does any job.
      - alert: AcmdSaUnheard
        expr: >
          min by (fabric) (acmd_sa_heard_seconds) > 1800
          unless on (fabric) acmd_sa_up == 0
        labels: {severity: warning}
        annotations:
          summary: "No node has heard from the SA for {{ $value | humanizeDuration }}; run acmctl check on one"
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
