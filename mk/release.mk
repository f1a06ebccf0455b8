RELEASE_TESTS += test-release
.PHONY: test-release

test-release: library test-build
	scripts/check-release $(BUILT) $(CARGO_TARGET_DIR)/debug
	$(if $(TRIPLE),scripts/check-glibc $(GLIBC) $(BUILT)/cgpin $(BUILT)/cgpind $(LIBRARY)/$(SONAME))
