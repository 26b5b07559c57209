CARGO ?= cargo

# Set this to test against another Envoy.
export CUTOVER_TEST_ENVOY ?= $(CURDIR)/target/tools/envoy/envoy
# Each end-to-end test runs a controller, an Envoy and containers, so it needs a core to itself.
export RUST_TEST_THREADS ?= 2

.PHONY: build check test test-upgrade demo bench bench-fleet envoy dist test-dist

build:
	$(CARGO) build --release

# The quick loop. It needs neither Docker nor Envoy.
check:
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --all-targets -- -D warnings
	$(CARGO) test -p cutover-core

test:
	tests/fetch-tools.sh
	$(CARGO) test --workspace --no-fail-fast

# Upgrades from the last release, which is built from git history unless CUTOVER_TEST_RELEASED names its binary.
test-upgrade: envoy
	tests/fetch-tools.sh busybox pebble etcd
	released=$${CUTOVER_TEST_RELEASED:-$$(CARGO="$(CARGO)" tests/build-released.sh)} && \
	CUTOVER_TEST_RELEASED=$$released $(CARGO) test --test upgrade -- --ignored

demo: envoy
	$(CARGO) build --bins --example app --example demo
	$(CARGO) run --quiet --example demo

bench: envoy
	tests/fetch-tools.sh busybox nginx haproxy traefik wrk
	$(CARGO) bench --bench peers -- $(or $(TOPICS),all)

bench-fleet:
	tests/fetch-tools.sh etcd consul
	$(CARGO) test --test fleet benchmark -- --ignored --nocapture

dist:
	CARGO="$(CARGO)" .ci/dist/build

test-dist: dist
	CARGO="$(CARGO)" tests/dist.sh

envoy:
	@test -x "$(CUTOVER_TEST_ENVOY)" || tests/fetch-tools.sh envoy
