if [ -d /run/systemd/system ]; then
    systemctl stop acmd.socket acmd.service || true
    # The keeper itself stays until the last connected program has gone.
    systemctl stop acmd-keeper.socket || true
fi
if command -v systemctl >/dev/null; then
    systemctl --quiet --no-reload disable acmd.socket acmd.service || true
fi
