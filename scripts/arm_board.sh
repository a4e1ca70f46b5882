#!/usr/bin/env bash
# Build an emulated Arm board in DIR, from Debian's packages. It needs apt but not root, and
# installs nothing outside DIR.
#   DIR/bin/python   arm64 Python with numpy and grpcio, on a Neoverse N1
#   DIR/bin/run      runs any other AArch64 program
# QEMU_CPU selects another core, such as cortex-a53. PYTHON names the Python whose pip to use.
set -euo pipefail
dir=$(realpath -m "${1:?usage: arm_board.sh DIR}")
command -v apt-get >/dev/null || { echo "The emulated board needs Debian's apt-get." >&2; exit 2; }
mkdir -p "$dir"/{bin,root,debs/partial,lists/partial}
touch "$dir/status"

# unpack_packages ARCH PACKAGE...: extract the packages and their dependencies under DIR/root.
unpack_packages() {
  local options=(-qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o Debug::NoLocking=1
    -o "Dir::State::status=$dir/status" -o "Dir::State::lists=$dir/lists"
    -o "Dir::Cache=$dir" -o "Dir::Cache::archives=$dir/debs" -o APT::Sandbox::User=root)
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install -y --download-only --no-install-recommends "${@:2}" >/dev/null
  for deb in "$dir"/debs/*.deb; do
    dpkg-deb -x "$deb" "$dir/root"
    rm "$deb"
  done
}
unpack_packages arm64 python3 libstdc++6
unpack_packages "$(dpkg --print-architecture)" qemu-user-static
[ -e "$dir/root/lib" ] || ln -s usr/lib "$dir/root/lib"

python=$(basename "$(readlink "$dir/root/usr/bin/python3")")
"${PYTHON:-python3}" -m pip install -q --upgrade --target "$dir/site" --only-binary :all: \
  --python-version "${python#python}" --platform manylinux_2_28_aarch64 \
  --platform manylinux2014_aarch64 numpy grpcio protobuf

cat >"$dir/bin/run" <<END
#!/bin/sh
export QEMU_CPU="\${QEMU_CPU:-neoverse-n1}"
exec "$dir/root/usr/bin/qemu-aarch64-static" -L "$dir/root" "\$@"
END
# -0 makes this wrapper sys.executable, so that Python's subprocesses are emulated too.
cat >"$dir/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$dir/root/usr" PYTHONPATH="$dir/site\${PYTHONPATH:+:\$PYTHONPATH}"
exec "$dir/bin/run" -0 "\$0" "$dir/root/usr/bin/$python" "\$@"
END
chmod +x "$dir"/bin/*
"$dir/bin/python" -c 'import numpy, platform; print("The board is ready:", platform.machine())'
