# What the programs and the library are built for. See docs/packaging.md
#
# ARCH=aarch64 cross-builds. GLIBC=2.28 links against that glibc, and GLIBC=host against this machine's.
# Packages and their tests have 2.28, which comes from conda-forge.

ARCH ?= $(shell uname -m)
ifeq ($(origin GLIBC),undefined)
PACKAGING_GOALS = deb rpm stage packages-for-tests $(if $(shell command -v micromamba),test test-% release)
GLIBC := $(if $(filter $(PACKAGING_GOALS),$(MAKECMDGOALS))$(filter-out $(shell uname -m),$(ARCH)),2.28,host)
endif
export GLIBC

ifeq ($(GLIBC),2.28)
TRIPLE = $(ARCH)-unknown-linux-gnu
CROSS = $(TOOLS)/$(ARCH)/bin/$(ARCH)-conda-linux-gnu-
LINKER = $(CROSS)gcc
# CC and AR are for the C in the bridge's TLS crate.
PLATFORM_ENV = CC_$(subst -,_,$(TRIPLE))=$(LINKER) AR_$(subst -,_,$(TRIPLE))=$(CROSS)ar
PLATFORM_FLAGS = --target $(TRIPLE) --config 'target.$(TRIPLE).linker="$(LINKER)"'
else
LINKER = $(CC)
endif
OUTPUT = $(CARGO_TARGET_DIR)$(TRIPLE:%=/%)

.PHONY: linker

linker:
	$(if $(TRIPLE),@scripts/fetch-linker $(ARCH) $(TOOLS)/$(ARCH))
