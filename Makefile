# pyverbs is built for the distribution's interpreter, so the tests run on that one.
SYSTEM_PYTHON ?= /usr/bin/python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH):/usr/sbin:/sbin

.PHONY: demo demo-lab test test-platforms lint bytecode unit bench packages system-packages platform-packages

demo: .venv-demo/installed
	.venv-demo/bin/python -m tests.demo

demo-lab: .venv/installed
	python -m tests.lab.demo

# Unit tests and guests keep their own time, so two can run side by side. The other tiers get the machine to themselves.
test: lint bytecode
	pytest --numprocesses 2 --dist worksteal tests/unit
	pytest --ignore tests/unit --ignore tests/kernel
	pytest --numprocesses 2 --dist worksteal tests/kernel

# The kernel tier's core on other systems than this one, outside CI. tests/kernel/platforms.py describes them.
PLATFORMS := debian-13 linux-6.12 arm64
CORE := bindings echoes kernel_clients watch
# Debian 13 adds the tests that depend most on rdma-core and systemd, and Linux 6.12 those of the neighbour table.
test-debian-13: CORE += connections package service
test-linux-6.12: CORE += overhearing package

# Two guests run side by side. Each one's output appears when it ends.
test-platforms:
	$(MAKE) --jobs 2 --keep-going --output-sync $(PLATFORMS:%=test-%)

$(PLATFORMS:%=test-%): test-%: .venv/installed platform-packages
	CI=true ACMD_TEST_PLATFORM=$* pytest $(CORE:%=tests/kernel/test_%.py)

lint: .venv/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

# The packages ship bytecode. Where Python may not write it, each of the hundreds of daemons would compile the source.
bytecode: .venv/installed
	python -m compileall -q acmd tests

unit: .venv/installed
	pytest tests/unit

bench: bytecode
	python -m tests.bench

# Not in .venv, whose Debian packages include a subnet manager: this may be run on a cluster node.
packages: .venv-packages/installed
	.venv-packages/bin/python systemd/packaging/build.py dist

system-packages:
	sed 's/#.*//' tests/packages.txt tests/*/packages.txt | xargs .ci/apt-install

# This waits for system-packages because apt runs only once at a time.
platform-packages: system-packages
	.ci/apt-install gcc-aarch64-linux-gnu mmdebstrap qemu-system-arm

.venv/installed: pyproject.toml | system-packages
	$(SYSTEM_PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev,packages]'
	touch $@

.venv-demo/installed: pyproject.toml
	python3 -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable .
	touch $@

.venv-packages/installed: pyproject.toml
	.ci/apt-install dpkg-dev python3-venv rpm
	$(SYSTEM_PYTHON) -m venv .venv-packages
	.venv-packages/bin/pip install --quiet --editable '.[packages]'
	touch $@
