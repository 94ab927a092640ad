# pyverbs is built for the distribution's interpreter, so the tests run on that one.
SYSTEM_PYTHON ?= /usr/bin/python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH):/usr/sbin:/sbin

.PHONY: demo demo-lab test test-platforms lint bytecode unit bench packages system-packages

demo: .venv-demo/installed
	.venv-demo/bin/python -m tests.demo

demo-lab: .venv/installed
	python -m tests.lab.demo

# Unit tests and guests keep their own time, so two can run side by side. The other tiers get the machine to themselves.
test: lint bytecode
	pytest --numprocesses 2 --dist worksteal tests/unit
	pytest --ignore tests/unit --ignore tests/kernel
	pytest --numprocesses 2 --dist worksteal tests/kernel

# The kernel tier on other systems than this one, outside CI. tests/kernel/platforms.py describes them.
PLATFORMS := linux-6.12 debian-13 arm64
CORE := $(patsubst %,tests/kernel/test_%.py,bindings echoes kernel_clients watch)
test-linux-6.12: CORE += tests/kernel/test_overhearing.py tests/kernel/test_package.py
# Debian 13 runs all but the stock applications and the comparisons of time. Its cmtime is not the one that 12 has.
test-debian-13: CORE := tests/kernel -k 'not (test_applications or test_connections_timing or cmtime)'

test-platforms: $(PLATFORMS:%=test-%)

$(PLATFORMS:%=test-%): test-%: .venv/installed
	.ci/apt-install gcc-aarch64-linux-gnu mmdebstrap qemu-system-arm
	CI=true ACMD_TEST_PLATFORM=$* pytest $(CORE)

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
