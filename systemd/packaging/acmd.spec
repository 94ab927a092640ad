# The tree is complete as it is staged: no bytecode for the builder's Python, no rewritten interpreter lines.
%global __os_install_post %{nil}
%global _binary_payload w9.gzdio

Name: acmd
Version: @version@
Release: 1
Summary: InfiniBand address and path resolver
License: Unspecified
BuildArch: noarch
# The private libraries must neither satisfy nor need any other package.
AutoReqProv: no
# RHEL 9 and SLES 15 have an older python3, and pyverbs only for that one. acmd then calls libibverbs itself.
Requires: (python3 >= 3.10 or python3.12 or python3.11 or python311)
Recommends: (python3-pyverbs if python3 >= 3.10)
Requires: (libibverbs or libibverbs1)
Requires: (libibumad or libibumad3)
Requires(preun): findutils

%description
A drop-in replacement for ibacm. It answers librdmacm and the kernel from a
cache of paths that it keeps in step with the fabric.

Installing it starts nothing, and it can be installed beside ibacm.

%install
mkdir -p "%{buildroot}/usr/libexec"
cp -a "%{staged}/." "%{buildroot}"
ln -s ../bin/python3 "%{buildroot}@python@"

%posttrans
mkdir -p /usr/libexec
for python in python3 python3.12 python3.11; do
    if "/usr/bin/$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
        ln -sfn "../bin/$python" @python@
        break
    fi
done
@activate@

%preun
if [ "$1" = 0 ]; then
@deactivate@
fi
@clean@

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

%files
%defattr(-,root,root,-)
/usr/bin/acmctl
/usr/sbin/acmd
/usr/sbin/acm-keeper
/usr/lib/acmd
%ghost @python@
/usr/lib/systemd/system/acmd.service
/usr/lib/systemd/system/acmd.socket
/usr/lib/systemd/system/acmd-keeper.service
/usr/lib/systemd/system/acmd-keeper.socket
/usr/share/acmd
/usr/share/bash-completion/completions/acmctl
/usr/share/zsh/site-functions/_acmctl
%doc /usr/share/doc/acmd
%doc /usr/share/man/man*/*
