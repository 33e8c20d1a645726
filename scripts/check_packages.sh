#!/usr/bin/env bash
# Installs the last commit from git and as a wheel, and runs each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }

pip install -c "$root/constraints.txt" "git+file://$root"
env/bin/launcher-populator render -f "$root/manifests/examples/basic.yaml" --node n1 | grep launcher-config-hash
pip uninstall --yes launcher-populator

pip wheel --no-deps --wheel-dir . "$root"
# The demo starts the controller, here at the lowest versions that we declare.
sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([0-9.]*\).*/\1==\2/p' "$root/pyproject.toml" >lowest.txt
grep -q prometheus-client lowest.txt
# The pins become ceilings, as an old version may not take the pinned one of what it needs.
sed 's/==/<=/' "$root/constraints.txt" >ceilings.txt
pip install -r lowest.txt -c ceilings.txt "$(echo ./launcher_populator-*.whl)[demo]"
env/bin/launcher-populator demo
