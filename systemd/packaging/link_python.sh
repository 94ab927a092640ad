# The link names one version of Python, so that it dangles when that version goes. The triggers look for that.
for python in python3 python3.14 python3.13 python3.12 python3.11; do
    if "/usr/bin/$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
        mkdir -p /usr/libexec
        ln -sfn "$(readlink -f "/usr/bin/$python")" @python@
        break
    fi
done
[ -e @python@ ] || exit 0
@activate@
