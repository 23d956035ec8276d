#!/usr/bin/env bash
# Runs the loops of gather and search under Bochs, which emulates AVX-512. The program takes the
# place of the BIOS, because booting an operating system there would take minutes.
set -euo pipefail
out=$1
mkdir -p "$out"

c++ -std=c++20 -O3 -DNDEBUG -Icpp/include -Icpp/src -fno-stack-protector -ffunction-sections -fdata-sections \
  cpp/tests/bare_metal/{boot.S,main.cpp} cpp/src/cpu/{backend,wide_rows}.cpp -o "$out/check" \
  -static -nostdlib -lgcc -Wl,--gc-sections,--script=cpp/tests/bare_metal/rom.ld,--build-id=none
objcopy -O binary "$out/check" "$out/rom"

check() {
  TERM=dumb timeout 300 bochs -q -f /dev/null -rc <(printf 'continue\nquit\n') 'display_library: term' \
    "romimage: file=$out/rom" "cpu: model=$1, reset_on_triple_fault=0" 'port_e9_hack: enabled=1' \
    'panic: action=fatal' "log: $out/$1.log" </dev/null >"$out/$1.out" 2>&1 || true
  grep -a "^$2 copies rightly and multiplies rightly" "$out/$1.out" | sed "s/^/$1: /" || { cat "$out/$1.out"; exit 1; }
}
check tigerlake avx512
check corei7_skylake_x avx2
