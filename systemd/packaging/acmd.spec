# The staged tree is complete. rpm must not add bytecode for the builder's Python, or rewrite the interpreter lines.
%global __os_install_post %{nil}
%global _binary_payload w9.gzdio
%global pythons python3, python3.14, python3.13, python3.12, python3.11, python311

Name: acmd
Version: @version@
Release: 1
Summary: InfiniBand address and path resolver
License: Unspecified
Source0: acmd-%{version}.tar.gz
BuildArch: noarch
BuildRequires: python3
# The private libraries must neither satisfy nor need any other package.
AutoReqProv: no
# RHEL 9 and SLES 15 have an older python3, and pyverbs only for that one. acmd then calls libibverbs itself.
Requires: (python3 >= 3.10 or python3.14 or python3.13 or python3.12 or python3.11 or python311)
Recommends: (python3-pyverbs if python3 >= 3.10)
Requires: (libibverbs or libibverbs1)
Requires: (libibumad or libibumad3)
Requires(preun): findutils

%description
A drop-in replacement for ibacm. It answers librdmacm and the kernel from a
cache of paths that it keeps in step with the fabric.

Installing it starts nothing, and it can be installed beside ibacm.

%prep
%setup -q

%install
python3 systemd/packaging/stage.py "%{buildroot}" --python @python@ --zsh-functions site-functions \
    --site $(printf '/usr/lib/python3.%%s/site-packages ' 10 11 12 13 14)
mkdir -p "%{buildroot}/usr/libexec"
ln -s ../bin/python3 "%{buildroot}@python@"

%posttrans
@link_python@

%triggerpostun -- %{pythons}
# If the Python that acmd ran on has been removed, move to another.
[ ! -e @python@ ] || exit 0
@link_python@

%triggerin -- %{pythons}
# If there was no other at that time, move to the first that is installed.
[ -L @python@ ] && [ ! -e @python@ ] || exit 0
@link_python@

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
# The directories are listed too, since most of these Pythons are not installed, and nothing else would remove them.
/usr/lib/python3.*
/usr/lib/systemd/system/acmd.service
/usr/lib/systemd/system/acmd.socket
/usr/lib/systemd/system/acmd-keeper.service
/usr/lib/systemd/system/acmd-keeper.socket
/usr/lib/sysctl.d/10-acmd.conf
/usr/share/acmd
/usr/share/bash-completion/completions/acmctl
/usr/share/zsh/site-functions/_acmctl
%doc /usr/share/doc/acmd
%doc /usr/share/man/man*/*

%changelog
* @date@ @maintainer@ - @version@-1
- Release @version@. /usr/share/doc/acmd/CHANGELOG.md lists the changes and the steps of an upgrade.
