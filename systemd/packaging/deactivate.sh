if [ -d /run/systemd/system ]; then
    systemctl stop acmd.socket acmd.service || true
fi
if command -v systemctl >/dev/null; then
    systemctl --quiet --no-reload disable acmd.socket acmd.service || true
fi
