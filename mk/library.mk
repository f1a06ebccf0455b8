# make library  builds libcgpin.so.1 and libcgpin.a in target/release/lib
# make header   writes include/cgpin.h from src/ffi
#
# PROFILE=dev builds in target/debug instead. CARGO_FLAGS=--no-default-features leaves the programs out.

CARGO_FLAGS ?=
RUSTC ?= rustc
NM ?= $(CROSS)nm
OBJCOPY ?= $(CROSS)objcopy

VERSION := $(shell sed -n '0,/^version = /s/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME = libcgpin.so.1
BUILT = $(OUTPUT)/$(PROFILE:dev=debug)
LIBRARY = $(BUILT)/lib
EXPORTS = src/ffi/libcgpin.map
HEADER_TOOL = $(CARGO) run --quiet --locked --manifest-path ffi-tests/cbindgen/Cargo.toml \
	--target-dir $(CARGO_TARGET_DIR)/cbindgen

.PHONY: library release header ask-cargo
.DELETE_ON_ERROR:
.PRECIOUS: $(BUILT)/libcgpin.rlib

all: library

# The build that `make test` uses.
release: library

library: $(LIBRARY)/$(SONAME) $(LIBRARY)/libcgpin.a

$(BUILT)/libcgpin.rlib: ask-cargo | linker
	$(CARGO) build $(PLATFORM_FLAGS) --profile $(PROFILE) --bins --lib $(CARGO_FLAGS)

# The partial link drops what the exported functions do not reach. Every other symbol is then made
# local, so that the archive can stand beside another Rust library in one program.
$(LIBRARY)/cgpin.o: $(BUILT)/libcgpin.rlib src/ffi/link.rs $(EXPORTS)
	@mkdir -p $(@D)
	MAKEFLAGS= $(RUSTC) src/ffi/link.rs --edition 2024 --crate-type staticlib -o $(@D)/whole.a \
		--extern cgpin=$< -L dependency=$(BUILT)/deps $(TRIPLE:%=--target % -L dependency=$(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/deps) \
		$(if $(filter release,$(PROFILE)),-C opt-level=3 -C lto -C codegen-units=1) $(RUSTFLAGS)
	sed -n 's/^ *\(cgpin_.*\);$$/\1/p' $(EXPORTS) >$(@D)/exports
	$(if $(CROSS),$(CROSS)ld,$(LD)) -r --gc-sections --force-group-allocation $$(sed 's/^/--require-defined=/' $(@D)/exports) \
		$(@D)/whole.a -o $@
	$(OBJCOPY) --remove-section=.llvmbc --remove-section=.llvmcmd $@
	$(NM) --undefined-only --format=just-symbols $@ >$(@D)/imports
	$(OBJCOPY) --keep-global-symbols=$(@D)/exports --strip-unneeded-symbols=$(@D)/imports $@
	@rm $(@D)/whole.a $(@D)/exports $(@D)/imports

$(LIBRARY)/libcgpin.a: $(LIBRARY)/cgpin.o
	rm -f $@
	$(if $(CROSS),$(CROSS)ar,$(AR)) rcsD $@ $<

# nodelete: a thread that ends after dlclose() still runs the library's thread-local destructors.
$(LIBRARY)/$(SONAME): $(LIBRARY)/cgpin.o
	$(LINKER) -shared $(LDFLAGS) -Wl,-soname,$(SONAME),--version-script=$(EXPORTS),--gc-sections,--as-needed,--hash-style=both \
		-Wl,-z,defs,-z,relro,-z,now,-z,noexecstack,-z,nodelete $< -lm -lpthread -ldl -o $@

header:
	$(HEADER_TOOL) >$(CARGO_TARGET_DIR)/cgpin.h
	mv $(CARGO_TARGET_DIR)/cgpin.h include/cgpin.h
