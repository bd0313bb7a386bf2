# Everything is written under $(BUILD).
#
#   make                 the command, the libraries and the Python package
#   make test            the C tests and the quick Python tests; scripts/check runs everything
#   make install         honours PREFIX and DESTDIR; see docs/deploy.md
#
#   WERROR=1             warnings are errors
#   SANITIZE=address,undefined BUILD=build/sanitize

BUILD ?= build
PREFIX ?= /usr/local
SYSCONFDIR ?= $(if $(filter /usr,$(PREFIX)),,$(PREFIX))/etc
# Where the system's Python looks under PREFIX, if anywhere.
PYTHON_SITE ?= $(firstword $(filter $(PREFIX)/lib/% $(PREFIX)/lib64/%, \
	$(shell /usr/bin/python3 -c 'import site; print(*site.getsitepackages())' 2>/dev/null)))
CFLAGS ?= -O2 -g
CLANG ?= clang
LLVM_STRIP ?= llvm-strip
# Debian's is in /usr/sbin. Ubuntu's there is a wrapper, which fails without the running kernel's tools.
BPFTOOL ?= $(firstword $(wildcard /usr/lib/linux-tools/*/bpftool) \
	$(shell PATH="$$PATH:/usr/sbin"; command -v bpftool) bpftool)
PROTOC_C ?= protoc-c

TRIPLE := $(shell $(CC) -dumpmachine)
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla \
	-Wno-unused-parameter -Wno-format-nonliteral $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
SOURCE_FLAGS := -std=gnu11 -D_GNU_SOURCE -I. -Iproto/include -isystem $(BUILD)/gen
COMPILE = $(CC) $(SOURCE_FLAGS) $(CPPFLAGS) $(WARNINGS) $(SANITIZERS) -fPIC -pthread \
	-fno-semantic-interposition -fno-strict-aliasing -ffunction-sections -fdata-sections -MMD -MP $(CFLAGS)
LINK = $(CC) $(SANITIZERS) -pthread $(CFLAGS) -Wl,--as-needed,--gc-sections,-z,relro,-z,now $(LDFLAGS)
BPF_FLAGS := -target bpf -O2 -g -I. -D__$(firstword $(subst -, ,$(TRIPLE)))__ \
	-idirafter /usr/include/$(TRIPLE) -idirafter /usr/$(TRIPLE)/include \
	-Wall -Wextra -Wno-unused-parameter $(if $(WERROR),-Werror)

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
sources = $(sort $(shell find $(1) -name '*.c' ! -name '*.bpf.c'))
objects_in = $(call objects,$(call sources,$(1)))
SOURCES := $(call sources,proto ipc bpf decoders plugin)
TEST_SOURCES := $(call sources,tests)
PRELOAD_SOURCES := $(call sources,ipc/agent/preload)
DOUBLE_SOURCES := $(call sources,ipc/agent/devices/ascend/double)
GENERATED := $(patsubst proto/%.proto,$(BUILD)/gen/%.pb-c.c,$(wildcard proto/*.proto))
AGENT := $(filter-out $(PRELOAD_SOURCES) $(DOUBLE_SOURCES),$(call sources,ipc/agent))
CLIENT := $(call sources,ipc/client)
CLI := $(call sources,plugin/cli)
HELPERS := $(addprefix $(BUILD)/lib/rankscope/,symbolize scribe rankscope-relay)
# Sources that several programs and libraries share form one archive; each links what it uses.
PARTS := $(filter-out ipc/agent/% ipc/client/% ipc/dynolog/% ipc/python/% plugin/cli/% plugin/helpers/% \
	plugin/monitor.c,$(SOURCES))
ARCHIVE := $(BUILD)/obj/parts.a
SYSTEM_LIBRARIES := -lnng -lmbedtls -lmbedx509 -lmbedcrypto -lprotobuf-c -ljson-c -lbpf -levent_extra -levent_core \
	-lsqlite3 -lz -ldl -lm

LIBRARIES := $(foreach name,agent client monitor,$(BUILD)/lib/librankscope-$(name).so)
HEADERS := $(wildcard proto/include/rankscope/*.h)
PRELOAD := $(BUILD)/lib/librankscope-preload.so
DYNOLOG := $(BUILD)/lib/librankscope-dynolog.so
DOUBLE := $(BUILD)/lib/librankscope-reporter-double.so
PYTHON_SOURCES := $(wildcard $(addprefix ipc/python/,*.py *.pth rankscope/*.py rankscope/*/*.py)) \
	ipc/python/rankscope/py.typed
PYTHON := $(PYTHON_SOURCES:ipc/%=$(BUILD)/%) \
	$(foreach name,agent python,$(BUILD)/python/rankscope/librankscope-$(name).so)
BUILT_HEADERS := $(addprefix $(BUILD)/include/rankscope/,$(notdir $(HEADERS)))

.PHONY: all test test-c test-tools test-programs simdevice install clean tidy
.SECONDARY:
.DELETE_ON_ERROR:

all: $(BUILD)/bin/rankscope $(HELPERS) $(LIBRARIES) $(PRELOAD) $(PYTHON) \
	$(DOUBLE) $(DYNOLOG) $(BUILT_HEADERS)

$(BUILD)/gen/%.pb-c.c: proto/%.proto
	@mkdir -p $(@D)
	$(PROTOC_C) -Iproto --c_out=$(@D) $<

$(BUILD)/obj/%.pb-c.o: $(BUILD)/gen/%.pb-c.c | $(GENERATED)
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(BUILD)/obj/%.o: %.c $(GENERATED)
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

$(BUILD)/obj/probes.bpf.o: $(wildcard bpf/programs/*) bpf/shared.h
	@mkdir -p $(@D)
	$(CLANG) $(BPF_FLAGS) -c bpf/programs/probes.bpf.c -o $@
	$(LLVM_STRIP) -g $@

# clang-tidy cannot see that libbpf frees the skeleton.
$(BUILD)/gen/probes.skel.h: $(BUILD)/obj/probes.bpf.o
	@mkdir -p $(@D)
	(echo '// NOLINTBEGIN' && $(BPFTOOL) gen skeleton $< name rankscope_bpf && echo '// NOLINTEND') >$@

$(call objects_in,bpf) $(addprefix tidy/,$(call sources,bpf)): $(BUILD)/gen/probes.skel.h
$(BUILD)/obj/plugin/verdict/output/page.o: $(addprefix plugin/verdict/output/page.,html css js)

$(ARCHIVE): $(call objects,$(PARTS)) $(GENERATED:$(BUILD)/gen/%.c=$(BUILD)/obj/%.o)
	@rm -f $@
	$(AR) qcs $@ $^

# Each library starts threads that outlive a dlclose, so none may be unloaded.
define link_library
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(@F),-z,nodelete,--version-script=$(filter %.map,$^) \
		$(if $(SANITIZE),,-Wl,-z,defs) $(filter-out %.map,$^) $(1) -o $@
endef

$(BUILD)/lib/librankscope-agent.so.1: $(call objects,$(AGENT)) $(ARCHIVE) ipc/agent/agent.map
	$(call link_library,-l:libprotobuf-c.a -ldl)

$(BUILD)/lib/librankscope-client.so.1: $(call objects,$(CLIENT)) $(ARCHIVE) ipc/client/client.map
	$(call link_library,$(SYSTEM_LIBRARIES))

$(BUILD)/lib/librankscope-monitor.so.1: $(call objects,plugin/monitor.c) $(ARCHIVE) plugin/monitor.map
	$(call link_library,$(SYSTEM_LIBRARIES))

$(DOUBLE).1: $(call objects,$(DOUBLE_SOURCES)) $(ARCHIVE) ipc/agent/devices/ascend/double/double.map
	$(call link_library)

$(DYNOLOG): $(call objects_in,ipc/dynolog proto/util/spawn.c) ipc/dynolog/dynolog.map
	$(call link_library,-ldl)

$(BUILD)/lib/%.so: $(BUILD)/lib/%.so.1
	ln -sf $(<F) $@

$(PRELOAD): $(call objects,$(PRELOAD_SOURCES)) $(BUILD)/lib/librankscope-agent.so
	$(LINK) -shared $^ -Wl,-soname,$(@F),-rpath,'$$ORIGIN' -o $@

$(BUILD)/bin/rankscope: $(call objects,$(CLI)) $(ARCHIVE) $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(SYSTEM_LIBRARIES) -Wl,-rpath,'$$ORIGIN/../lib' -o $@

# libstdc++ is there for its demangler.
$(BUILD)/lib/rankscope/symbolize: $(call objects_in,plugin/helpers/symbolize) $(ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ -ldw -l:libstdc++.so.6 -o $@

# The file writer. docs/security.md gives users its installed name.
$(BUILD)/lib/rankscope/scribe: $(call objects_in,plugin/helpers/file_writer) $(ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) $^ $(SYSTEM_LIBRARIES) -o $@

$(BUILD)/lib/rankscope/rankscope-relay: $(call objects_in,plugin/helpers/relay) \
		$(call objects,ipc/client/links.c ipc/client/credentials.c) $(ARCHIVE) $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $^ $(SYSTEM_LIBRARIES) -Wl,-rpath,'$$ORIGIN/..' -o $@

$(BUILD)/python/%: ipc/python/%
	install -Dm644 $< $@

$(BUILD)/python/rankscope/librankscope-agent.so: $(BUILD)/lib/librankscope-agent.so.1
	install -Dm755 $< $@

$(BUILD)/python/rankscope/librankscope-python.so: $(call objects_in,ipc/python) $(BUILD)/lib/librankscope-agent.so
	@mkdir -p $(@D)
	$(LINK) -shared $^ -o $@

$(BUILT_HEADERS) &: $(HEADERS)
	install -Dm644 -t $(BUILD)/include/rankscope $^

# After a cross-build, EMULATOR runs the command.
$(BUILD)/share/man/man1/rankscope.1: scripts/packaging/manual.py $(BUILD)/bin/rankscope
	rm -rf $(BUILD)/share
	python3 $< $(BUILD)/share $(EMULATOR) $(BUILD)/bin/rankscope

VERSION = $(shell sed -n 's/.*RANKSCOPE_VERSION "\(.*\)"/\1/p' proto/include/rankscope/common.h)
# $(call install_filled,TEMPLATE,PATH[,NAME])
install_filled = sed -e 's|@PREFIX@|$(PREFIX)|; s|@SYSCONFDIR@|$(SYSCONFDIR)|; s|@VERSION@|$(VERSION)|' \
	-e "s|@NAME@|$(3)|" scripts/packaging/$(1) | install -Dm644 /dev/stdin $(DESTDIR)$(PREFIX)/$(2)

# `install` makes new files and never writes into old ones, which running jobs may have mapped.
install: all $(BUILD)/share/man/man1/rankscope.1
	install -Dm755 -t $(DESTDIR)$(PREFIX)/bin $(BUILD)/bin/rankscope
	install -Dm755 -t $(DESTDIR)$(PREFIX)/lib $(LIBRARIES:=.1) $(DOUBLE).1 $(PRELOAD) $(DYNOLOG)
	install -Dm755 -t $(DESTDIR)$(PREFIX)/lib/rankscope $(HELPERS)
	cp -Pf $(LIBRARIES) $(DOUBLE) $(DESTDIR)$(PREFIX)/lib
	install -Dm644 -t $(DESTDIR)$(PREFIX)/include/rankscope $(HEADERS)
	for file in $(PYTHON:$(BUILD)/%=%); do \
		install -Dm644 $(BUILD)/$$file $(DESTDIR)$(PREFIX)/lib/rankscope/$$file || exit; done
	install -Dm644 -t $(DESTDIR)$(PREFIX)/share/rankscope/proto proto/*.proto
	install -Dm644 -t $(DESTDIR)$(PREFIX)/share/rankscope/clickhouse plugin/clickhouse/*.sql
	$(call install_filled,dynolog-rankscope.conf,share/rankscope/dynolog.service.d/rankscope.conf)
	$(call install_filled,rankscope.service.in,lib/systemd/system/rankscope.service)
	for name in $(LIBRARIES:$(BUILD)/lib/librankscope-%.so=%) reporter-double; do \
		$(call install_filled,rankscope.pc.in,lib/pkgconfig/rankscope-$$name.pc,$$name) || exit; done
	for folder in prometheus kubernetes slurm; do install -Dm644 scripts/packaging/$$folder/* \
		-t $(DESTDIR)$(PREFIX)/share/rankscope/$$folder || exit; done
	chmod 755 $(DESTDIR)$(PREFIX)/share/rankscope/slurm/*
	for folder in man/man1 bash-completion/completions zsh/site-functions; do \
		install -Dm644 -t $(DESTDIR)$(PREFIX)/share/$$folder $(BUILD)/share/$$folder/* || exit; done
	install -Dm644 -t $(DESTDIR)$(PREFIX)/share/doc/rankscope README.md CHANGELOG.md
	install -Dm644 -t $(DESTDIR)$(PREFIX)/share/doc/rankscope/docs docs/*.md docs/report.png
	install -Dm644 -t $(DESTDIR)$(PREFIX)/share/doc/rankscope/docs/examples docs/examples/*
	test -e $(DESTDIR)$(SYSCONFDIR)/rankscope.json || \
		install -Dm644 -t $(DESTDIR)$(SYSCONFDIR) scripts/packaging/rankscope.json
	site=$(PYTHON_SITE); test -z "$$site" || { install -d $(DESTDIR)$$site && ln -sfr -t $(DESTDIR)$$site \
		$(addprefix $(DESTDIR)$(PREFIX)/lib/rankscope/python/,rankscope rankscope.pth _rankscope_hook.py); }

clean:
	rm -rf $(BUILD)

# Files named *_test.c are cmocka programs. tests/programs/*.c are run by the end-to-end tests.
TESTS := $(patsubst %.c,$(BUILD)/%,$(filter %_test.c,$(TEST_SOURCES)))
TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/programs/*.c) tests/bpf/trainer.c)
BENCHMARKS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/bench/*.c))
TEST_SUPPORT := $(call objects,$(wildcard tests/support/*.c))

$(TESTS) $(BENCHMARKS): $(BUILD)/%: $(BUILD)/obj/%.o $(TEST_SUPPORT) $(ARCHIVE) $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter-out %.o,$^) $(SYSTEM_LIBRARIES) -lcmocka \
		-Wl,-rpath,'$$ORIGIN/$(shell realpath -m --relative-to=$(@D) $(BUILD)/lib)' -o $@

$(filter $(BUILD)/tests/bpf/%,$(TESTS)): $(call objects,tests/bpf/machine.c tests/bpf/rig.c)

# scripts/fuzz builds the fuzzer, with clang. Its targets are also linked into an ordinary test.
FUZZ_TARGETS := $(call objects,$(filter-out %_test.c %/libfuzzer.c,$(wildcard tests/fuzz/*.c)) \
	$(AGENT) plugin/monitor.c plugin/helpers/relay/poll.c)
$(BUILD)/tests/fuzz/replay_test: $(FUZZ_TARGETS)
$(BUILD)/tests/fuzz/replay_test $(BUILD)/bin/fuzzer: private LINK += \
	$(foreach name,helper_start dynolog_on_relayed_poll tcp_peer_find_process clickhouse_query \
		getgrnam_r getpwnam_r,-Xlinker --wrap=$(name))

$(BUILD)/bin/fuzzer: $(call objects,tests/fuzz/libfuzzer.c) $(FUZZ_TARGETS) $(TEST_SUPPORT) $(ARCHIVE)
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer $^ $(SYSTEM_LIBRARIES) -lcmocka -o $@

$(BUILD)/tests/ipc/agent/devices/ascend/reporter_double_test: $(DOUBLE)
$(BUILD)/tests/ipc/agent/devices/ascend/reporter_test: $(call objects,$(AGENT))

$(TEST_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(LIBRARIES)
	@mkdir -p $(@D)
	$(LINK) $(filter %.o,$^) $(filter-out %.o,$^) $(SYSTEM_LIBRARIES) \
		-Wl,-rpath,'$$ORIGIN/../../lib' -o $@

$(BUILD)/tests/programs/reporter: $(ARCHIVE) $(DOUBLE)
$(BUILD)/tests/programs/rows_of_trace: $(ARCHIVE)
$(BUILD)/tests/programs/minimal_vendor: $(call objects,$(filter-out %/vendors.c,$(AGENT))) $(ARCHIVE)
$(BUILD)/tests/programs/finished $(BUILD)/tests/programs/unruly: $(call objects,$(AGENT)) $(ARCHIVE)

# Stand-ins for the vendor's libraries, under their names.
STANDINS := $(patsubst tests/standins/%.c,$(BUILD)/tests/standins/lib%.so,$(wildcard tests/standins/*.c))

$(BUILD)/tests/standins/lib%.so: $(BUILD)/obj/tests/standins/%.o
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(@F),-Bsymbolic $^ -o $@

# A simulated accelerator for the PyTorch of scripts/install-torch. It is never sanitized. Its sources
# are one translation unit, as PyTorch's headers take most of the time.
TORCH := build/torch
SIMDEVICE_SOURCES := $(wildcard tests/standins/simdevice/*.cpp)

simdevice: $(BUILD)/tests/standins/_simdevice.so

$(BUILD)/tests/standins/_simdevice.so: $(SIMDEVICE_SOURCES) $(wildcard tests/standins/simdevice/*.h)
	@test -d $(TORCH)/include/ATen || { echo "PyTorch is missing: run scripts/install-torch" >&2; exit 1; }
	@mkdir -p $(@D)
	printf '#include "%s"\n' $(SIMDEVICE_SOURCES) | $(CXX) -std=c++20 -O1 -Wall $(if $(WERROR),-Werror) \
		-shared -fPIC -pthread -fvisibility=hidden -iquote . \
		$(addprefix -isystem ,$(TORCH)/include $(wildcard $(TORCH)/include/python3*)) -x c++ - \
		-L$(TORCH)/lib -lc10 -ltorch_cpu -o $@.new
	mv $@.new $@

test-programs: all $(STANDINS) $(TESTS) $(TEST_PROGRAMS) $(BENCHMARKS)

test-c: test-programs
	@status=0; for test in $(TESTS); do echo "$$test"; $$test || status=1; done; exit $$status

PYTEST := build/venv/bin/pytest

test: test-tools test-c
	RANKSCOPE_BUILD=$(BUILD) $(PYTEST) -q -m "not slow" --durations=5 --durations-min=1

test-tools:
	@test -x $(PYTEST) || { echo "$(PYTEST) is missing: run 'scripts/install-deps check'," \
		"or 'make test-c' for the C tests alone" >&2; exit 1; }

ALL_C := $(SOURCES) $(TEST_SOURCES)

tidy: $(ALL_C:%=tidy/%) tidy/bpf

tidy/%.c: $(GENERATED)
	@clang-tidy --quiet $*.c -- $(SOURCE_FLAGS) 2>&1 | (! grep -v ' warnings\? generated\.$$')

tidy/bpf:
	@clang-tidy --quiet bpf/programs/probes.bpf.c -- $(BPF_FLAGS) 2>&1 | (! grep -v ' warnings\? generated\.$$')

-include $(ALL_C:%.c=$(BUILD)/obj/%.d)
