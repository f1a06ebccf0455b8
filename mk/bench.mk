# make bench  measures cgpin beside the kernel's floor and its peers, as root. See docs/performance.md
# make bench-alarm  shows that it fails when a resize takes 30 microseconds longer
#
# ROWS='resize admit-quota' chooses rows by the first words of their names. RACE=10 is the seconds for each.
# ALONE=cgpin runs one contestant only, and UNDER='perf record -g -p' attaches a tool to its processes.

LINTS += lint-bench

BENCH = $(abspath $(OUTPUT))/bench
BENCH_DRIVER = --locked --manifest-path benches/driver/Cargo.toml --target-dir $(CARGO_TARGET_DIR)
BENCH_CC = $(CC) -O2 -g -Wall -Wextra -Werror
BENCH_GO = CGO_ENABLED=0 go

# $(call bench-for,PATTERNS,TARGETS) is TARGETS if one of those rows is to run.
bench-for = $(if $(if $(ROWS),$(filter $(1),$(ROWS)),all),$(2))
bench-option = $(if $(2),--$(1) '$(subst ','\'',$(2))')

.PHONY: bench bench-alarm bench-tools bench-programs bench-libraries bench-placement bench-kubelet lint-bench

bench: bench-tools
	@$(MAKE) --no-print-directory bench-programs
	@$(CARGO_TARGET_DIR)/debug/cgpin-bench $(BUILT) $(call bench-option,seconds,$(RACE)) \
		$(call bench-option,alone,$(ALONE)) $(call bench-option,under,$(UNDER)) $(ROWS)

bench-alarm:
	@mkdir -p $(BENCH)
	! PLANTED_NS=30000 $(MAKE) --no-print-directory bench ROWS=resize-adopted-1 >$(BENCH)/planted
	grep ALARM $(BENCH)/planted

bench-tools:
	@scripts/install-tools benches/packages.txt

bench-programs: library $(call bench-for,set set-1 set-256,bench-libraries)
bench-programs: $(call bench-for,kubelet% placement%,bench-placement) $(call bench-for,kubelet%,bench-kubelet)
	@mkdir -p $(BENCH) $(BUILT)/bench
	$(BENCH_CC) benches/contestants/floor.c -o $(BENCH)/floor
	$(BENCH_CC) -Iinclude benches/contestants/library.c $(LIBRARY)/$(SONAME) -Wl,-rpath,$(abspath $(LIBRARY)) \
		-o $(BUILT)/bench/library
	$(CARGO) build $(BENCH_DRIVER)

bench-libraries:
	@mkdir -p $(BENCH)
	$(BENCH_CC) benches/peers/libcgroup.c -lcgroup -o $(BENCH)/libcgroup
	$(BENCH_GO) build -C benches/peers/go -o $(BENCH)/opencontainers
	$(CARGO) build --release --locked --manifest-path benches/peers/rust/Cargo.toml --target-dir $(BENCH)

bench-placement: linker
	$(CARGO) build $(PLATFORM_FLAGS) --profile $(PROFILE) --example placement

bench-kubelet:
	$(BENCH_GO) build -C benches/peers/kubelet -o $(BENCH)/kubelet

# The crate of the Rust peers and the module of kubelet take minutes to compile, so only their format is checked.
lint-bench:
	$(CARGO) fmt --manifest-path benches/driver/Cargo.toml --check
	rustfmt --check --edition 2024 benches/peers/rust/src/main.rs
	$(CARGO) clippy $(BENCH_DRIVER) --all-targets -- -D warnings
	$(BENCH_CC) -fsyntax-only -Iinclude benches/contestants/*.c benches/peers/*.c
	@! gofmt -l benches | grep . || { echo "run gofmt -w on these" >&2; exit 1; }
	$(BENCH_GO) vet -C benches/peers/go
