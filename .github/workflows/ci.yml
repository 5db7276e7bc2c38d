name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The runner's own Rust moves on, and each clippy has new warnings.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt
      # The tests get other versions of CPython from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
      # Chromium's sandbox and the test in a container need these, which Ubuntu denies by default.
      - name: Allow user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  installs:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - run: scripts/release
      - run: scripts/try-installs
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: target/portable/dist
