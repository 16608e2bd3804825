# A thin front for Meson and the scripts. CONTRIBUTING.md describes each target.

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all install demo test test-vm test-ceph test-long test-mutants bench lint format clean
.PHONY: uninstall deb test-package test-compilers bench-report soak

# $(call build,LISTS): installs the packages of these lists too, in one step, and builds.
define build
@scripts/install-packages build $(1)
@test -f build/build.ninja || meson setup build
@ninja -C build
endef

all:
	$(call build)

PREFIX = /usr/local
LIBDIR = lib

install: all
	@scripts/install build "$(PREFIX)" "$(LIBDIR)" "$(DESTDIR)"

uninstall:
	@ninja -C build uninstall

deb:
	@scripts/install-packages build deb
	@scripts/deb

demo:
	$(call build,demo)
	@scripts/demo

test:
	@scripts/install-packages build test
	@scripts/configure build
	@ninja -C build
	@scripts/test build

SEEDS ?= 100000
test-long:
	@scripts/install-packages build test
	@scripts/configure build
	@ninja -C build tests/sim/simulator tests/sim/overlay_seeds tests/sim/read_cache_seeds tests/sim/write_log_seeds
	@build/tests/sim/simulator --deferred --jobs $$(nproc) 1 $(SEEDS)
	@build/tests/sim/simulator --stacks --jobs $$(nproc) 1 $(SEEDS)
	@build/tests/sim/overlay_seeds 1 $$(($(SEEDS) / 10))
	@build/tests/sim/overlay_seeds --compress 1 $$(($(SEEDS) / 20))
	@build/tests/sim/read_cache_seeds 1 $(SEEDS)
	@build/tests/sim/simulator --snapshots --jobs $$(nproc) 1 $$(($(SEEDS) / 10))
	@build/tests/sim/write_log_seeds 1 $(SEEDS)

MINUTES ?= 30
soak:
	$(call build,test)
	@PYTHONPATH=tests/system/support /usr/bin/python3 -m soak --minutes=$(MINUTES) $(SEED:%=--seed=%)

test-mutants:
	@scripts/install-packages build test
	@scripts/test-mutants

test-vm:
	$(call build,test vm)
	@scripts/test-vm

test-package:
	@scripts/install-packages build test deb
	@PYTHONPATH=tests/system/support /usr/bin/python3 -m pytest --quiet --junitxml=build-package/results/package.xml tests/package

test-compilers:
	@scripts/install-packages build compilers
	@scripts/test-compilers

test-ceph:
	$(call build,test ceph)
	@scripts/build-rbd-module
	@scripts/test-ceph

bench:
	@scripts/install-packages build bench ceph vm
	@scripts/configure build
	@scripts/build-rbd-module
	@PYTHONPATH=tests/system/support:tests/ceph:tests/vm /usr/bin/python3 -m bench $(ONLY) $(ROUNDS:%=--rounds=%) $(RUNTIME:%=--runtime=%)

bench-report:
	@scripts/install-packages bench
	@PYTHONPATH=tests/system/support:tests/ceph:tests/vm /usr/bin/python3 -m bench --report-only

lint:
	@scripts/install-packages build test lint
	@scripts/configure build
	@scripts/lint $(FILES)

format:
	@scripts/install-packages lint
	@scripts/lint --format $(FILES)

clean:
	rm -rf build build-*/
