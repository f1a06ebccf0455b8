# make test-runtimes  runs real dockerd, Podman and libvirtd with cgpin, each in a guest

SLOW_TESTS += test-runtimes

RUNTIMES = $(abspath $(CARGO_TARGET_DIR))/runtimes
RUNTIME_TESTS = $(addprefix test-runtime-,docker-systemd docker-cgroupfs podman libvirt)

.PHONY: test-runtimes $(RUNTIME_TESTS)

test-runtimes: $(RUNTIMES)
	@$(MAKE) $(OVERLAP) $(RUNTIME_TESTS)

$(RUNTIMES):
	tests/runtimes/fetch $@

$(RUNTIME_TESTS): test-runtime-%: $(RUNTIMES)
	$(TEST_PROGRAMS)
	tests/guest/boot --systemd --kernel 6.12 --timeout 2400 -- \
		tests/runtimes/$(firstword $(subst -, ,$*)) $(RUNTIMES) $(dir $(CGPIN)) $(word 2,$(subst -, ,$*))
