# Each target first installs what it lacks. See scripts/setup.

BUILD ?= build
JOBS ?= $(shell nproc)
# Where a user who is not root has the Debian packages unpacked.
LOCAL := $(CURDIR)/.deps/usr
FASHION_MNIST = $(firstword $(wildcard /usr/share/datasets/fashion-mnist) $(LOCAL)/share/datasets/fashion-mnist)
WITH_TOOLS := scripts/with-tools

.PHONY: build train test lint bench clean

define compile
	@scripts/setup $(1)
	@$(WITH_TOOLS) cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING \
		-DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" -DLOCKSTEP_TESTS=$(2)
	@$(WITH_TOOLS) cmake --build $(BUILD) --parallel $(JOBS)
	@.venv/bin/python -c 'import pathlib, site, sys; \
		pathlib.Path(site.getsitepackages()[0], "lockstep.pth").write_text(str(pathlib.Path(sys.argv[1]).resolve()))' \
		$(BUILD)/python
endef

build:
	$(call compile,build,OFF)

train: build
	@scripts/setup data
	$(BUILD)/bin/lockstep train mnist-cnn --data "$(FASHION_MNIST)" --nproc 2 --epochs 1

# Three tests run at once, as they spend much of their time waiting for timeouts and for each other.
test:
	$(call compile,build data test,ON)
	@FASHION_MNIST="$(FASHION_MNIST)" $(WITH_TOOLS) ctest --test-dir $(BUILD) --parallel 3 --output-on-failure --no-tests=error
	@FASHION_MNIST="$(FASHION_MNIST)" LOCKSTEP_BUILD="$(abspath $(BUILD))" $(WITH_TOOLS) .venv/bin/python -m pytest -q -n 3

# Builds the benchmarks' peers too. The benchmarks themselves are the scripts in bench/.
bench:
	$(call compile,build data test bench,ON)

# Needs the build folder of `make test`.
lint:
	@scripts/setup lint
	@.venv/bin/python scripts/lint.py --build $(BUILD)

clean:
	rm -rf $(BUILD)
