# make test-portable  tests arm64, Linux 7.3, pure cgroup v1, glibc 2.28, the source packages, an upgrade and cargo install

SLOW_TESTS += test-portable

PORTABLE = $(abspath $(CARGO_TARGET_DIR))/portable
RELEASED_COMMIT = 0795e7d6f790038d9d8c8fd2c6857a9403663183
PORTABLE_GUESTS := $(filter-out $(GUESTS),$(addprefix test-guest-,$(shell tests/guest/run --names)))
PORTABLE_TESTS = test-packaged-aarch64 test-source-deb test-source-rpm $(PORTABLE_GUESTS) test-packaged-x86_64 \
	test-upgrade test-cargo-install

.PHONY: test-portable $(PORTABLE_GUESTS) test-source-deb test-source-rpm portable-sources test-upgrade test-cargo-install

test-portable:
	@scripts/install-tools tests/portable/packages.txt
	@$(MAKE) $(OVERLAP) $(PORTABLE_TESTS)

$(PORTABLE_GUESTS): test-guest-%:
	tests/guest/run $*

test-guest-systemd-hybrid-deb: packages-for-tests

test-packaged-%:
	rm -rf $(PORTABLE)/$*
	$(MAKE) deb rpm ARCH=$* GLIBC=2.28 KUBE_PROFILE=release DIST=$(PORTABLE)/$*
	tests/portable/packaged $* $(PORTABLE)/$* $(TOOLS)/$*

portable-sources:
	rm -rf $(PORTABLE)/sources
	$(MAKE) source-packages DIST=$(PORTABLE)/sources

test-source-deb test-source-rpm: test-source-%: portable-sources
	tests/portable/from-source $* $(PORTABLE)/sources

# A debug build has the same scripts, records and cgroups as a release build.
$(PORTABLE)/released:
	rm -rf $@.new && mkdir -p $@.new && git archive $(RELEASED_COMMIT) | tar -x -C $@.new
	env -u MAKEFLAGS -u CARGO_TARGET_DIR make -C $@.new deb PROFILE=dev DIST=$@ && rm -rf $@.new

test-upgrade: $(PORTABLE)/released test-packaged-x86_64
	tests/guest/boot --systemd --timeout 1200 -- tests/portable/upgrade $(PORTABLE)/released $(PORTABLE)/x86_64

test-cargo-install:
	tests/portable/cargo-install $(PORTABLE)/cargo
