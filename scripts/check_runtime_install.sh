#!/usr/bin/env bash
# check_runtime_install.sh DIR VERSION PIP_ARGUMENT...: install loopwright_runtime alone on that
# Python version, import all of it, and run the library that check_install.sh left in DIR.
set -euo pipefail
directory=$(realpath "${1:?usage: check_runtime_install.sh DIR VERSION PIP_ARGUMENT...}")
scripts=$(dirname "$0")
"$scripts/create_venv.sh" "$directory/runtime-venv" "$2"
cp -r "$scripts/../loopwright_runtime" "$directory/runtime-source" # pip builds in place
"$directory/runtime-venv/bin/pip" install --quiet "$directory/runtime-source[board]" "${@:3}"
cd "$directory"

runtime-venv/bin/python - <<'END'
import importlib
import pkgutil

import numpy as np

import loopwright_runtime

for module in pkgutil.walk_packages(loopwright_runtime.__path__, "loopwright_runtime."):
    importlib.import_module(module.name)
(result,) = loopwright_runtime.load("model.so").run(dict(np.load("in.npz")))
np.testing.assert_allclose(result, np.load("expected.npy"), atol=1e-4)
END
