# These link only with clang, so they are built on request: by scripts/fuzz.
executable('nbd', 'nbd.c', dependencies: export_nbd, link_args: '-fsanitize=fuzzer', build_by_default: false)
foreach target : ['vhost_messages', 'vhost_ring']
  executable(target, target + '.c', 'vhost_world.c',
    dependencies: export_vhost, link_args: '-fsanitize=fuzzer', build_by_default: false)
endforeach
executable('label', 'label.c', dependencies: store, link_args: '-fsanitize=fuzzer', build_by_default: false)
executable('journal', 'journal.c', dependencies: writeback, link_args: '-fsanitize=fuzzer', build_by_default: false)
