# Short names for CMake commands. CMAKE_FLAGS passes options on: make demo CMAKE_FLAGS=-DKERNLET_PLUGINS=sm90
CMAKE_FLAGS ?=
export CMAKE_GENERATOR ?= Ninja

.PHONY: build demo test dist lint clean
.NOTPARALLEL:

build:
	@packaging/install-dependencies.sh build
	cmake --preset release $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $$(nproc)

demo: build
	build/release/bin/kernlet demo

test:
	@packaging/install-dependencies.sh test
	cmake --preset release -DKERNLET_TESTS=ON $(CMAKE_FLAGS)
	cmake --build --preset release --parallel $$(nproc)
	ctest --preset release --parallel 2

dist: build
	rm -rf build/dist
	cpack --config build/release/CPackConfig.cmake -B build/dist
	rm -rf build/dist/_CPack_Packages

lint:
	.ci/lint

clean:
	rm -rf build
