# make           builds target/release/cgpin, cgpind and the C library; `make install` installs them
# make run       runs a pinned, quota-limited command and shows what the kernel enforces
# make check     runs the lints and the unit and host tests, and boots no guest; run it before each commit
# make test      installs what is missing and runs the tests of CI; the host's cgroups are not touched
# make test-all  runs those, and then the slow ones
# make lint      checks formatting and runs the linters
#
# A file in mk/ may add targets, and append them to TESTS, RELEASE_TESTS, SLOW_TESTS or LINTS.

CARGO ?= cargo
PROFILE ?= release
SHARED ?= ../shared
JOBS ?= 2
CARGO_TARGET_DIR ?= target
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cgpin-tools
export PATH := $(TOOLS)/go/usr/lib/go-1.26/bin:$(PATH)
CGPIN = $(CARGO_TARGET_DIR)/debug/cgpin

# Steps start in this order, JOBS at a time, and a step's output appears when it ends.
TESTS = $(filter-out $(SYSTEMD_GUESTS),$(GUESTS)) test-unit test-host test-real-machines test-conformance
# Those that need the release build.
RELEASE_TESTS = $(SYSTEMD_GUESTS)
SLOW_TESTS =
LINTS = lint-clippy lint-format lint-shell
OVERLAP = --no-print-directory --jobs=$(JOBS) --output-sync=target --keep-going

# A step for each guest, so that those that need no package can run beside the release build.
GUESTS := $(addprefix test-guest-,$(shell tests/guest/run --of-ci))
SYSTEMD_GUESTS = $(filter test-guest-systemd-%,$(GUESTS))

.PHONY: all run tools check test test-all test-build test-with-release lint $(GUESTS) $(TESTS) $(LINTS)

all:
	$(CARGO) build --release --bins

run:
	$(CARGO) build --bin cgpin
	@scripts/demo $(CGPIN)

tools:
	@scripts/install-tools

check:
	@$(MAKE) $(OVERLAP) $(LINTS) test-unit test-host

test: tools
	@$(MAKE) --no-print-directory test-build
	@$(MAKE) $(OVERLAP) test-with-release $(TESTS); status=$$?; $(name-absent-suites); exit $$status

# Make returns to a step that waits for another only once it has started all the rest. In a make of
# their own, which shares the JOBS, the longest guest does not end up last and alone.
test-with-release:
	@$(MAKE) packages-for-tests
	@$(MAKE) --assume-old=packages-for-tests $(RELEASE_TESTS)

# One after the other, because each of them runs JOBS steps at a time.
test-all:
	@status=0; for suite in test $(SLOW_TESTS); do $(MAKE) --no-print-directory $$suite || status=1; done; \
		$(name-absent-suites); exit $$status

SHARED_SUITES = real-machines conformance
name-absent-suites = for suite in $(SHARED_SUITES); do \
	[ -d $(SHARED)/$$suite ] || echo "NOT RUN: test-$$suite, because there is no $(SHARED)/$$suite"; done

# The unit tests run in no guest, so optimising them would only cost minutes. Unlike `cargo test --config`,
# this leaves the library as it is, which they depend on for its features.
BUILD_UNIT_TESTS = $(CARGO) rustc --lib --profile test --message-format json-render-diagnostics -- -C opt-level=0

# With an example, the programs have the features of the tests, and are not compiled again.
TEST_PROGRAMS = $(CARGO) build --bins --example probe

test-build:
	$(CARGO) build --examples --test '*'
	$(BUILD_UNIT_TESTS) >/dev/null

$(GUESTS): test-guest-%:
	tests/guest/run $*

test-unit:
	built=$$($(BUILD_UNIT_TESTS)) && "$$(printf '%s\n' "$$built" | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p')"

test-host:
	targets=$$(scripts/host-test-targets) && $(CARGO) test --no-fail-fast $$targets
	$(CARGO) test --doc

$(SHARED_SUITES:%=test-%): test-%: test-build
	@[ ! -d $(SHARED)/$* ] || $(SHARED)/$*/check $(CGPIN)

lint:
	@$(MAKE) $(OVERLAP) $(LINTS)

lint-clippy:
	$(CARGO) clippy --all-targets -- -D warnings
	@# Without the tests' `internals` feature, which hides dead code.
	$(CARGO) clippy --lib --bins -- -D warnings
	$(CARGO) clippy --lib --no-default-features -- -D warnings

lint-format:
	$(CARGO) fmt --all --check

lint-shell:
	scripts/lint-shell

include mk/platform.mk $(filter-out mk/platform.mk,$(sort $(wildcard mk/*.mk)))
