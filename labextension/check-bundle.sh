#!/bin/sh
# Fails if bundle/ is not what the sources build. Either way it leaves a fresh one.
set -eu
cd "$(dirname "$0")"
before=$(mktemp -d)
trap 'rm -rf "$before"' EXIT
cp -R bundle/. "$before"
npm run --silent build
if ! diff -rq "$before" bundle; then
  echo "labextension/bundle was stale. It is now rebuilt: commit it." >&2
  exit 1
fi
