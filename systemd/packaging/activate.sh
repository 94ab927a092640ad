# Bytecode belongs to the node's Python, and neither the sandboxed daemon nor an ordinary user can write it.
@python@ -I -m compileall -q /usr/lib/acmd
if [ -d /run/systemd/system ]; then
    # systemd-sysctl reads every file in sysctl.d as it does at boot, so a site's own file wins over 10-acmd.conf.
    # It is asked only for a limit that still has Linux's default, since a site may also set one by other means.
    for default in gc_thresh2=512 gc_thresh3=1024; do
        limit=/net/ipv4/neigh/default/${default%=*}
        if grep -qsx "${default#*=}" "/proc/sys$limit"; then
            /usr/lib/systemd/systemd-sysctl --prefix "$limit" || true
        fi
    done
    systemctl daemon-reload || true
    # The service only: the sockets stay open, and connected programs notice nothing.
    systemctl try-restart acmd.service || true
fi
