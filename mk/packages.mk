# make deb rpm  writes the packages to dist/. See docs/packaging.md
# make source-packages  writes a source DEB and a source RPM there, with the crates that they need
# make manuals  writes the manual pages and the completions

DIST ?= dist
RELEASE ?= 1
SYSTEMDDIR ?= $(PREFIX)/lib
SOURCE_DATE_EPOCH ?= $(or $(shell git log -1 --format=%ct 2>/dev/null),$(shell stat -c %Y Cargo.toml))

MANUALS = $(CARGO_TARGET_DIR)/manuals
PACKAGING = $(abspath $(CARGO_TARGET_DIR))/packaging$(if $(filter-out $(shell uname -m),$(ARCH)),-$(ARCH))
DEB_ARCH = $(subst x86_64,amd64,$(subst aarch64,arm64,$(ARCH)))
STAGE = $(PACKAGING)/stage
# Packages with a debug build in them are for tests, so quick compression will do.
UNPUBLISHED = $(filter dev,$(PROFILE) $(KUBE_PROFILE))
package-date = $$(LC_ALL=C date -u -d @$(SOURCE_DATE_EPOCH) $(1))

.PHONY: manuals install-manuals install-service stage deb rpm source-packages test-packages

# The generators are development dependencies, so that they stay out of the programs.
manuals:
	rm -rf $(MANUALS)
	$(CARGO) run --quiet --example manuals -- $(MANUALS)

install: manuals

install-files: install-service install-manuals

install-manuals:
	if [ -d $(MANUALS) ]; then cd $(MANUALS) && find . -type f -exec $(INSTALL) -D -m 644 {} "$(abspath $(DESTDIR)$(DATADIR))/{}" ';'; fi

install-service:
	$(call install-template,packaging/systemd/cgpind.service.in,$(SYSTEMDDIR)/systemd/system/cgpind.service)
	$(call install-template,packaging/systemd/cgpin-apply.service.in,$(SYSTEMDDIR)/systemd/system/cgpin-apply.service)
	$(INSTALL) -d "$(DESTDIR)$(SYSTEMDDIR)/systemd/system/multi-user.target.wants"
	ln -sf ../cgpin-apply.service "$(DESTDIR)$(SYSTEMDDIR)/systemd/system/multi-user.target.wants"
	$(INSTALL) -m 644 packaging/systemd/cgpind.socket "$(DESTDIR)$(SYSTEMDDIR)/systemd/system/cgpind.socket"
	$(INSTALL) -D -m 644 packaging/systemd/sysusers.conf "$(DESTDIR)$(SYSTEMDDIR)/sysusers.d/cgpin.conf"

# $(call list-crates,MANIFEST,PACKAGE)
define list-crates
	$(CARGO) tree --manifest-path $(1) --edges normal,no-proc-macro --prefix none --format '{p}: {l}' >$(PACKAGING)/crates
	mkdir -p $(STAGE)/usr/share/doc/$(2)
	sed '/^$(2) /d; s/ (\*)$$//' $(PACKAGING)/crates | sort -u >$(STAGE)/usr/share/doc/$(2)/crates.txt
endef

stage: library manuals kube
	rm -rf $(STAGE)
	@$(MAKE) --no-print-directory install-files install-kube DESTDIR=$(STAGE) PREFIX=/usr
	$(INSTALL) -D -m 644 packaging/cgpin.toml $(STAGE)/etc/cgpin/cgpin.toml
	$(INSTALL) -d $(STAGE)/etc/cgpin/workloads.d
	$(INSTALL) -D -m 644 packaging/prometheus/alerts.yaml $(STAGE)/usr/share/cgpin/prometheus-alerts.yaml
	$(INSTALL) -D -m 755 packaging/retire $(STAGE)/usr/libexec/cgpin/retire
	$(INSTALL) -D -m 644 -t $(STAGE)/usr/share/doc/cgpin docs/*.md
	$(INSTALL) -D -m 644 -t $(STAGE)/usr/share/doc/cgpin/guides docs/guides/*.md
	$(call list-crates,Cargo.toml,cgpin)
	$(call list-crates,kube/Cargo.toml,cgpin-kube)
	cd $(STAGE)/usr && $(CROSS)strip --strip-unneeded --remove-section=.comment bin/cgpin sbin/* lib/$(SONAME)
	chmod -R u=rwX,go=rX $(STAGE)

# $(call add-debian,RELEASE,DIRECTORY)
define add-debian
	cp -a packaging/debian $(2)
	sed "s/@VERSION@/$(VERSION)/; s/@RELEASE@/$(1)/; s/@DATE@/$(call package-date,-R)/" \
		$(2)/debian/changelog.in >$(2)/debian/changelog && rm $(2)/debian/changelog.in
endef

# $(call build-deb,RELEASE,DIRECTORY)
define build-deb
	rm -rf $(PACKAGING)/deb-$(1) && mkdir -p $(PACKAGING)/deb-$(1)/cgpin $(2)
	$(call add-debian,$(1),$(PACKAGING)/deb-$(1)/cgpin)
	cd $(PACKAGING)/deb-$(1)/cgpin && MAKEFLAGS= STAGE=$(STAGE) \
		$(if $(UNPUBLISHED),DPKG_DEB_COMPRESSOR_TYPE=gzip DPKG_DEB_COMPRESSOR_LEVEL=1) \
		dpkg-buildpackage --build=binary --no-sign --no-pre-clean --no-check-builddeps --host-arch $(DEB_ARCH)
	mv $(PACKAGING)/deb-$(1)/*.deb $(2)
endef

deb: stage
	$(call build-deb,$(RELEASE),$(DIST))

RPMBUILD = SOURCE_DATE_EPOCH=$(SOURCE_DATE_EPOCH) rpmbuild --quiet --nodeps --define '_topdir $(PACKAGING)/rpm' \
	--define '_dbpath $(PACKAGING)/rpm/db' --define '_buildhost localhost'

define write-spec
	rm -rf $(PACKAGING)/rpm && mkdir -p $(DIST) $(PACKAGING)/rpm/SOURCES
	sed "s/@VERSION@/$(VERSION)/; s/@RELEASE@/$(RELEASE)/; s/@DATE@/$(call package-date,'+%a %b %d %Y')/" \
		packaging/rpm/cgpin.spec.in >$(PACKAGING)/rpm/cgpin.spec
endef

rpm: stage
	$(write-spec)
	$(RPMBUILD) -bb --target $(ARCH)-linux --define 'stage $(STAGE)' --define 'license_file $(abspath LICENSE)' \
		$(if $(UNPUBLISHED),--define '_binary_payload w1.gzdio') $(PACKAGING)/rpm/cgpin.spec
	mv $(PACKAGING)/rpm/RPMS/*/*.rpm $(DIST)

SOURCE = $(PACKAGING)/source/cgpin-$(VERSION)
TARBALL = $(PACKAGING)/source/cgpin_$(VERSION).orig.tar.gz

source-packages:
	rm -rf $(PACKAGING)/source && packaging/export-source $(SOURCE)
	tar -c --sort=name --owner=0 --group=0 --mtime=@$(SOURCE_DATE_EPOCH) -C $(dir $(SOURCE)) $(notdir $(SOURCE)) | gzip -n >$(TARBALL)
	$(write-spec)
	cp $(TARBALL) $(PACKAGING)/rpm/SOURCES/cgpin-$(VERSION).tar.gz
	$(RPMBUILD) -bs $(PACKAGING)/rpm/cgpin.spec
	$(call add-debian,$(RELEASE),$(SOURCE))
	cd $(dir $(SOURCE)) && dpkg-source --build $(SOURCE)
	mv $(PACKAGING)/source/cgpin_* $(PACKAGING)/rpm/SRPMS/*.rpm $(DIST)

# The systemd guests install these. The second release is what they upgrade to.
TEST_PACKAGES = $(PACKAGING)/test
.PHONY: packages-for-tests

packages-for-tests: deb rpm
	rm -rf $(TEST_PACKAGES) && mkdir -p $(TEST_PACKAGES)/next
	cp $(DIST)/*cgpin*_$(VERSION)-$(RELEASE)_$(DEB_ARCH).deb $(DIST)/cgpin*-$(VERSION)-$(RELEASE).$(ARCH).rpm $(TEST_PACKAGES)
	$(call build-deb,$(RELEASE).1,$(TEST_PACKAGES)/next)

$(SYSTEMD_GUESTS): packages-for-tests

RELEASE_TESTS += test-packages

test-packages: packages-for-tests
	lintian --fail-on error $(TEST_PACKAGES)/*.deb
	rpmlint --rpmlintrc packaging/rpm/rpmlintrc $(TEST_PACKAGES)/*.rpm
