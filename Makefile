# A thin front for Meson and the scripts. CONTRIBUTING.md describes each target.

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all test lint format clean

all:
	@scripts/install-packages build
	@test -f build/build.ninja || meson setup build
	@ninja -C build

test:
	@scripts/install-packages build test
	@scripts/configure build
	@ninja -C build
	@scripts/test build

lint:
	@scripts/install-packages build test lint
	@scripts/configure build
	@scripts/lint $(FILES)

format:
	@scripts/install-packages lint
	@scripts/lint --format $(FILES)

clean:
	rm -rf build build-*/
