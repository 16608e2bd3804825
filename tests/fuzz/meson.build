# These link only with clang, so they are built on request: by scripts/fuzz.
foreach target, protocol : {'nbd': export_nbd, 'vhost_messages': export_vhost, 'vhost_ring': export_vhost}
  executable(target, target + '.c', 'world.c',
    dependencies: protocol, link_args: '-fsanitize=fuzzer', build_by_default: false)
endforeach
executable('label', 'label.c', dependencies: store, link_args: '-fsanitize=fuzzer', build_by_default: false)
foreach target, module : {'journal': core, 'write_log': store}
  executable(target, target + '.c', 'memory_store.c',
    dependencies: module, link_args: '-fsanitize=fuzzer', build_by_default: false)
endforeach
executable('warm_list', 'warm_list.c', dependencies: runtime, link_args: '-fsanitize=fuzzer', build_by_default: false)
executable('read_cache', 'read_cache.c', dependencies: store, link_args: '-fsanitize=fuzzer', build_by_default: false)
