#!/bin/sh
# create_venv.sh DIR VERSION: make DIR a virtual environment of that Python version.
# VERSION is exact, as in 3.14, or a minimum, as in 3.14+. PYTHON names the interpreter to use.
# A matching environment is left unchanged. Any other is replaced.
set -eu
usage="usage: create_venv.sh DIR VERSION"
directory=${1:?$usage}
version=${2:?$usage}
minimum=${version%+}

# Print the path, outside any virtual environment, of interpreter $1, if its version matches.
resolve_interpreter() {
  "$1" -c '
import os, sys
version, actual = sys.argv[1], sys.version_info[:2]
minimum = tuple(map(int, version.rstrip("+").split(".")))
if not (actual >= minimum if version.endswith("+") else actual == minimum):
    sys.exit(1)
print(os.path.realpath(sys._base_executable))' "$version" 2>/dev/null
}

find_interpreter() {
  if [ -n "${PYTHON:-}" ]; then
    resolve_interpreter "$PYTHON"
    return
  fi
  resolve_interpreter "$directory/bin/python" && return
  # Under .python-version, pyenv's shims run that version or fail. In / they run the default.
  for name in "python$minimum" python3; do
    resolve_interpreter "$name" || (cd / && resolve_interpreter "$name") || continue
    return
  done
  return 1
}

if ! interpreter=$(find_interpreter); then
  cat >&2 <<END
Python $version is required, but was not found as ${PYTHON:-python$minimum or python3}.
Install it, as with \`uv python install $minimum\` or \`pyenv install $minimum\`, and try again.
For an interpreter that is elsewhere, set PYTHON=/path/to/python$minimum.
END
  exit 2
fi

current=$(resolve_interpreter "$directory/bin/python") || current=
if [ "$current" != "$interpreter" ] || [ ! -x "$directory/bin/pip" ]; then
  echo "Creating $directory with $interpreter"
  "$interpreter" -m venv --clear "$directory"
fi
