# Short names for CMake commands. CMAKE_FLAGS passes options on: make demo CMAKE_FLAGS=-DKERNLET_PLUGINS=sm90
CMAKE_FLAGS ?=
# The presets that `make dist` packs: any of portable, aarch64 and windows, or release.
DIST ?= $(if $(shell command -v micromamba),portable,release)
export CMAKE_GENERATOR ?= Ninja

.PHONY: build demo test dist lint clean
.NOTPARALLEL:

build:
	@packaging/install-dependencies.sh build
	cmake --preset release $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $$(nproc)

# The touch makes the next build configure again, and so return to the usual plugins.
demo:
	@packaging/install-dependencies.sh build
	cmake --preset release -DKERNLET_NATIVE_ONCE=ON $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $$(nproc)
	@touch build/release/CMakeCache.txt
	build/release/bin/kernlet demo

test:
	@packaging/install-dependencies.sh test
	cmake --preset release -DKERNLET_TESTS=ON $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $$(nproc)
	ctest --preset release --parallel 2

dist:
	@packaging/install-dependencies.sh dist
	@test "$(DIST)" != release || echo "kernlet: without micromamba, the packages are built with this system's compilers, and need its C and C++ runtime" >&2
	set -e; images=""; for preset in $(DIST); do \
	  test $$preset = release || packaging/toolchains/install.sh $$preset; \
	  cmake --preset $$preset -DKERNLET_IMAGES_FROM="$$images" $(CMAKE_FLAGS); \
	  cmake --build --preset $$preset --parallel $$(nproc); \
	  images=$${images:-$$PWD/build/$$preset}; \
	done
	rm -rf build/dist
	python3 -B packaging/release build/dist $(addprefix build/,$(DIST))

lint:
	.ci/lint

clean:
	rm -rf build
