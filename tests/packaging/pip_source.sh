#!/bin/sh
# pip builds what is committed, for the GPU that nvidia-smi lists.
. "$(dirname "$0")/common.sh"

python3 -m venv environment
PATH=$work/environment/bin:$PATH
printf '#!/bin/sh\necho 12.1\n' > environment/bin/nvidia-smi
chmod +x environment/bin/nvidia-smi

pip install --quiet "git+file://$source"
kernlet demo --device cpu
with_gpu 12.1i kernlet doctor | grep -F "uses jit"
test "$(with_gpu 9.0 env KERNLET_PLUGIN_PATH=/nowhere kernlet doctor | sed -n 's/^  to install it: //p')" = \
  "KERNLET_PLUGINS=sm90 pip install --force-reinstall ."
pip uninstall --quiet --yes kernlet-core
test -z "$(find environment -name 'kernlet*')"
