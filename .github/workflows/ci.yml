name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The lab boots Debian's kernel, and the default verbs bindings need this release's libclang.
    container:
      image: rust:1.95-bookworm
      # Some tests make namespaces and mounts of their own.
      options: --privileged --init --shm-size=1g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt && rustup target add aarch64-unknown-linux-gnu
      - run: ci/test
