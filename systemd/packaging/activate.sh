# Bytecode belongs to the node's Python, and neither the sandboxed daemon nor an ordinary user can write it.
@python@ -I -m compileall -q /usr/lib/acmd
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    # The service only: the sockets stay open, and connected programs notice nothing.
    systemctl try-restart acmd.service || true
fi
