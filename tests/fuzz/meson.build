# These link only with clang, so they are built on request: by scripts/fuzz.
executable('nbd', 'nbd.c', dependencies: export_nbd, link_args: '-fsanitize=fuzzer', build_by_default: false)
