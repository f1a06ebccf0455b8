TESTS += test-release
.PHONY: test-release

test-release: all test-build
	scripts/check-release $(CARGO_TARGET_DIR)/release $(CARGO_TARGET_DIR)/debug
