#!/bin/sh
# Install into a new environment, from the files alone.
. "$(dirname "$0")/common.sh"

python3 -m venv environment
PATH=$work/environment/bin:$PATH
export PIP_DISABLE_PIP_VERSION_CHECK=1
install() { pip install --quiet --no-index --find-links "$dist" "$@"; }
installed() { pip list --format freeze | sed -n 's/^\(kernlet.*\)==.*/\1/p' | xargs; }
# Succeeds if the package's metadata has the README as its description, in Markdown.
has_readme() {
  python - "$1" "$source/README.md" <<- 'END'
	import importlib.metadata, pathlib, sys
	metadata = importlib.metadata.metadata(sys.argv[1])
	assert metadata["Description-Content-Type"] == "text/markdown"
	assert metadata["Description"] == pathlib.Path(sys.argv[2]).read_text(encoding="utf-8")
	END
}

install kernlet-core
has_readme kernlet-core
kernlet demo --device cpu
kernlet nonsense 2> /dev/null || test $? = 2
prefix=$(python -c 'import ctypes, kernlet; ctypes.CDLL(kernlet.library_path()).kl_matmul; print(kernlet.install_prefix())')
# shellcheck disable=SC2046
cc "$examples/pruned.c" $(PKG_CONFIG_PATH=$prefix/lib/pkgconfig pkg-config --cflags --libs kernlet) -o pruned
./pruned | grep -F "128 vectors"

stop_without_plugin sm90
(cd "$dist" && sh -c "$(advised_command kernlet)")
with_gpu 9.0 kernlet doctor --warm | grep -F "uses sm90"
pip uninstall --quiet --yes kernlet-sm90
with_gpu 9.0 kernlet doctor | grep -F "no plugin"
pip uninstall --quiet --yes kernlet-core
test -z "$(find environment -name 'kernlet*')"

stop_without_plugin sm80
install kernlet-sm86
test "$(installed)" = "kernlet-core kernlet-sm80 kernlet-sm86"
install kernlet
has_readme kernlet
with_gpu 9.0 kernlet doctor | grep -F "uses sm90"
