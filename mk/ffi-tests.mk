# make test-ffi      builds C, C++ and Go programs against an installed tree, and runs them
# make test-oci-runtimes  compares `cgpin set --from-oci` with runc and crun
# make abi-baseline  records the ABI in ffi-tests/abi.baseline
# make go-fields     writes go/fields.go from the Varlink interface
#
# FFI_GUESTS=v2 FFI_STEPS=oci chooses guests, and steps of ffi-tests/in-guest.

RELEASE_TESTS += test-ffi
SLOW_TESTS += test-oci-runtimes
LINTS += lint-header lint-go

FFI_GUESTS ?= v2 v1
FFI = $(abspath $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/ffi-tests)
FFI_PREFIX = $(FFI)/stage/opt/cgpin
FFI_ENV = PKG_CONFIG_LIBDIR=$(FFI_PREFIX)/lib/pkgconfig PKG_CONFIG_SYSROOT_DIR=$(FFI)/stage
# Go's build cache does not notice that pkg-config's answer has changed, but it does notice these flags.
FFI_GO = $(FFI_ENV) CGO_LDFLAGS=-L$(FFI_PREFIX)/lib go
FFI_SHARED = $$($(FFI_ENV) pkg-config --cflags --libs cgpin)
FFI_STATIC = -static $$($(FFI_ENV) pkg-config --static --cflags --libs cgpin)
FFI_FLAGS = -O1 -g -Wall -Wextra -Werror -pthread
FFI_SANITIZED = -fsanitize=address,undefined -fno-sanitize-recover=all -static-libasan -static-libubsan $(FFI_SHARED)
FFI_PROGRAMS = $(addprefix $(FFI)/guest/,lifecycle-sanitized lifecycle-static race-shared pin-shared pin-static \
	pin-self-shared pin-self-static go-shared go-static go-pure go-examples set-static writer-shared \
	runtime-c runtime-go runtime-go-pure)

.PHONY: test-oci-runtimes test-oci-runtimes-% test-ffi test-ffi-host test-ffi-guest-% ffi-stage abi-baseline go-fields lint-header lint-go

test-ffi: test-ffi-host $(FFI_GUESTS:%=test-ffi-guest-%)

ffi-stage: library
	@rm -rf $(FFI) && mkdir -p $(FFI)/guest
	@$(MAKE) --silent install-programs install-library install-hook DESTDIR=$(FFI)/stage PREFIX=/opt/cgpin

abi-baseline: ffi-stage
	ffi-tests/abi $(FFI_PREFIX) >ffi-tests/abi.baseline

# These talk to a mock of the daemon, and touch no cgroup.
test-ffi-host: $(FFI)/fields $(FFI)/manners
	ffi-tests/check-install $(FFI_PREFIX)
	LD_LIBRARY_PATH=$(FFI_PREFIX)/lib $(FFI)/fields
	LD_LIBRARY_PATH=$(FFI_PREFIX)/lib $(FFI)/manners

$(FFI_GUESTS:%=test-ffi-guest-%): test-ffi-guest-%: $(FFI_PROGRAMS)
	tests/guest/boot --cgroup $* --timeout 900 --copy /usr/sbin/runc --copy /usr/bin/crun -- \
		ffi-tests/in-guest $(FFI) $(FFI_STEPS)

test-oci-runtimes: $(FFI_GUESTS:%=test-oci-runtimes-%)

$(FFI_GUESTS:%=test-oci-runtimes-%): test-oci-runtimes-%:
	$(TEST_PROGRAMS)
	tests/guest/boot --cgroup $* --timeout 1500 --copy /usr/sbin/runc --copy /usr/bin/crun --copy $(CGPIN) -- \
		ffi-tests/oci-runtimes/compare $(CGPIN)

$(FFI)/fields $(FFI)/manners: $(FFI)/%: ffi-stage
	@$(CC) $(FFI_FLAGS) ffi-tests/c/$*.c ffi-tests/c/check.c ffi-tests/c/mock.c $(FFI_SANITIZED) -o $@

# The end of a program's name says how it is linked.
ffi-link = $(if $(filter %-static,$@),$(FFI_STATIC),$(if $(filter %-sanitized,$@),$(FFI_SANITIZED),$(FFI_SHARED)))
ffi-cgo = CGO_ENABLED=$(if $(filter %-pure,$@),0,1)

$(FFI)/guest/lifecycle-%: ffi-stage
	@$(CC) $(FFI_FLAGS) ffi-tests/c/lifecycle.c ffi-tests/c/check.c $(ffi-link) -o $@

$(FFI)/guest/race-%: ffi-stage
	@$(CC) $(FFI_FLAGS) ffi-tests/c/race.c ffi-tests/c/check.c $(ffi-link) -o $@

$(FFI)/guest/pin-self-%: ffi-stage
	@$(CXX) $(FFI_FLAGS) -std=c++11 -pedantic ffi-tests/cpp/pin_self.cpp $(ffi-link) -o $@

$(FFI)/guest/pin-%: ffi-stage
	@$(CC) $(FFI_FLAGS) -std=c99 -pedantic ffi-tests/examples/pin.c $(ffi-link) -o $@

$(FFI)/guest/writer-%: ffi-stage
	@$(CC) $(FFI_FLAGS) ffi-tests/c/writer.c ffi-tests/c/check.c $(ffi-link) -o $@

$(FFI)/guest/set-%: ffi-stage
	@$(CC) $(FFI_FLAGS) -std=c99 -pedantic ffi-tests/examples/set.c $(ffi-link) -o $@

$(FFI)/guest/runtime-c: ffi-stage
	@$(CC) $(FFI_FLAGS) ffi-tests/examples/runtime.c $(FFI_SHARED) -ljansson -o $@

$(FFI)/guest/runtime-go $(FFI)/guest/runtime-go-pure: ffi-stage
	@$(ffi-cgo) $(FFI_GO) build -C ffi-tests/go -buildvcs=false -ldflags -s -o $@ ./runtime

$(FFI)/guest/go-examples: ffi-stage
	@$(FFI_GO) test -C go -vet=off -c -ldflags -s -o $@

$(FFI)/guest/go-%: ffi-stage
	@$(ffi-cgo) $(FFI_GO) test -C ffi-tests/go -vet=off -c -tags netgo -o $@ \
		-ldflags '-s $(if $(filter static,$*),-extldflags -static)'

lint-header:
	$(HEADER_TOOL) | diff -u include/cgpin.h - || { echo "include/cgpin.h is out of date: run 'make header'" >&2; exit 1; }
	rustfmt --check --edition 2024 src/ffi/link.rs ffi-tests/cbindgen/src/main.rs

GO_FIELDS = go run ffi-tests/go/generate/main.go <src/protocol/io.cgpin.varlink

go-fields:
	fields=$$($(GO_FIELDS)) && printf '%s\n' "$$fields" >go/fields.go

# Vetting needs the header and not the library, so a stand-in .pc file spares the lint a release build.
lint-go:
	@$(GO_FIELDS) | diff -u go/fields.go - || { echo "go/fields.go is out of date: run 'make go-fields'" >&2; exit 1; }
	@! gofmt -l go ffi-tests/go tests/compat | grep . || { echo "run gofmt -w on these" >&2; exit 1; }
	@mkdir -p $(CARGO_TARGET_DIR)/go-vet
	@printf 'Name: cgpin\nDescription: -\nVersion: 0\nCflags: -I$(CURDIR)/include\n' >$(CARGO_TARGET_DIR)/go-vet/cgpin.pc
	for module in go ffi-tests/go tests/compat; do \
		PKG_CONFIG_LIBDIR=$(abspath $(CARGO_TARGET_DIR))/go-vet go vet -C $$module ./... || exit; \
	done
	CGO_ENABLED=0 go vet -C go ./... && CGO_ENABLED=0 go vet -C ffi-tests/go ./...
