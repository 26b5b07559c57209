#!/usr/bin/env bash
# Builds the last release from git history into target/released, and prints the path of its binary.
# `make test-upgrade` upgrades from that binary. It is built only once.
set -euo pipefail
cd "$(dirname "$0")/.."

commit=a03810382b999d52a175de6575ba2af3bb92af66
root=$PWD/target/released/$commit

if [[ ! -x $root/bin/cutover ]]; then
    if ! git cat-file -e "$commit^{commit}" 2>/dev/null; then
        echo "The released commit $commit is not in this checkout's history." >&2
        echo "In a shallow clone, run 'git fetch --unshallow'. Or set CUTOVER_TEST_RELEASED to that release's binary." >&2
        exit 1
    fi
    # Unoptimised and in the shared target directory, so that compiled dependencies are reused.
    PATH=$PATH:$root/bin "${CARGO:-cargo}" install --locked --debug --target-dir "$PWD/target" --root "$root" \
        --git "file://$PWD" --rev "$commit" cutover >&2
fi
echo "$root/bin/cutover"
