#!/bin/sh
# Installs Python and this checkout into .venv on a worker. The images' own Python is too old for JAX.
set -eu

if [ -e /dev/accel0 ] || [ -e /dev/vfio/0 ]; then
    # Without lingering, systemd clears the user's shared memory when the ssh session ends.
    sudo -n loginctl enable-linger "$(id -un)" || true
    # JAX asks for this on v5e and later.
    echo always | sudo -n tee /sys/kernel/mm/transparent_hugepage/enabled >/dev/null || true
fi

PATH="$PATH:$PWD/.uv"
if ! command -v uv >/dev/null; then
    curl --fail --silent --show-error --location --retry 5 --output uv-installer.sh https://astral.sh/uv/install.sh
    UV_UNMANAGED_INSTALL="$PWD/.uv" sh uv-installer.sh
fi

install() {
    uv venv --allow-existing --python 3.12 .venv &&
        uv pip install --python .venv/bin/python --constraint requirements.lock '.[tpu]'
}
# With dozens of hosts downloading at once, one broken connection is likely.
install || install || install
