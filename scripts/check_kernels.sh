#!/usr/bin/env bash
# Checks the C kernels against plain loops, on x86-64 Linux. Arguments pick some of: sanitized emulated clang neon.
# Needs: apt-get install gcc clang gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
set -euo pipefail
cd "$(dirname "$0")/.."
source=hf_fastgen/runtime/kernels/csrc
native=tests/kernels/native
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT
flags=(-ffp-contract=off -fno-math-errno -Wall -Werror -I "$source")
sanitizers=(-O1 -g1 "-fsanitize=address,undefined" -fno-sanitize-recover=all)

compile() { "$@" "${flags[@]}" "$native/driver.c" -o "$build/driver" -lm -pthread; }

run_on_this_cpu() {
  "$build/driver" AVX2
  if grep -qw avx512f /proc/cpuinfo; then "$build/driver" AVX-512; fi
}

check_sanitized() {
  compile gcc "${sanitizers[@]}" "$source"/*.c
  run_on_this_cpu
}

# AVX-512's tiles and values on a CPU that has only AVX2.
check_emulated() {
  sed 's/avx512f,//' "$source/avx512.c" >"$build/avx512.c"
  compile gcc "${sanitizers[@]}" -Wno-psabi -DEMULATED_AVX512 -include "$native/emulated_avx512.h" \
    "$build/avx512.c" "$source/library.c"
  "$build/driver" "emulated AVX-512"
}

check_clang() {
  compile clang -O3 "$source"/*.c
  run_on_this_cpu
}

# Linux's wheels are built with gcc, and those for macOS with clang.
check_neon() {
  compile aarch64-linux-gnu-gcc -O3 -static "$source"/*.c
  qemu-aarch64 "$build/driver" NEON
  compile clang --target=aarch64-linux-gnu -O3 -static "$source"/*.c
  qemu-aarch64 "$build/driver" NEON
}

[ $# -gt 0 ] || set -- sanitized emulated clang neon
for name in "$@"; do
  echo "== $name"
  "check_$name"
done
