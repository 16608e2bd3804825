scratch = declare_dependency(link_with: static_library('scratch', 'scratch.c', dependencies: cmocka))
store_rig = declare_dependency(link_with: static_library('store_rig', 'store_rig.c', dependencies: [cmocka, store]),
  dependencies: [scratch, store])
# Every kind of store, with the simulator's among them.
subjects = declare_dependency(
  link_with: static_library('subjects', 'subject.c', dependencies: [cmocka, sim_stores]),
  dependencies: [store_rig, sim_stores])
faulty_calls = declare_dependency(link_args: '-Wl,--wrap=fdatasync,--wrap=preadv64,--wrap=pwritev64v2')

# test_NAME.c, and the highest folder that it uses.
unit_tests = {
  'loop': base,
  'cold_copy': checked_core,
  'disk_threads': [checked_core, declare_dependency(link_args: '-Wl,--wrap=memcpy,--wrap=cache_copy_run')],
  'engine': [runtime, scratch],
  'file': subjects,
  'file_claim': store_rig,
  'file_faults': [store_rig, faulty_calls],
  'handover': base,
  'latency': checked_core,
  'layout': store,
  'log': [base, scratch],
  'memory_limit': [base, scratch],
  'nbd_tracker': store,
  'nbd_parking': export_nbd,
  'occupancy': checked_core,
  'overlay_map': store,
  'pacing_rules': checked_core,
  'polling': base,
  'quota': checked_core,
  'rbd_session': store_rig,
  'store_contract': subjects,
  'units': [base, scratch],
}

foreach name, needs : unit_tests
  test(name, find_program('run-cmocka'),
    args: executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka, needs]),
    suite: 'unit', protocol: 'tap', timeout: name == 'store_contract' ? 600 : 120)
endforeach
