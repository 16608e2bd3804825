# The model store and the fault layer, which the stores' contract test uses too.
sim_stores = declare_dependency(
  link_with: static_library('sim_stores', 'fault_layer.c', 'medium.c', 'model_store.c', 'seed_runs.c', 'traffic.c',
    'world.c', dependencies: checked_core),
  include_directories: '.', dependencies: checked_core)

sim_library = static_library('sim',
  files(
    'changes.c',
    'client.c',
    'deferred.c',
    'host.c',
    'machine.c',
    'oracle.c',
    'settings.c',
    'snapshots.c',
    'stacking.c',
    'writer.c',
  ),
  dependencies: checked_core)
sim = declare_dependency(link_with: sim_library, dependencies: sim_stores)

simulator = executable('simulator', 'main.c', 'workload.c', dependencies: sim)
test('seeds', simulator, args: ['1', get_option('b_sanitize') == 'none' ? '250' : '80'], suite: 'sim', timeout: 300)
test('deferred seeds', simulator, args: ['--deferred', '1', get_option('b_sanitize') == 'none' ? '1500' : '300'],
  suite: 'sim', timeout: 300)
test('snapshot seeds', simulator, args: ['--snapshots', '1', get_option('b_sanitize') == 'none' ? '200' : '50'],
  suite: 'sim', timeout: 300)
test('stack seeds', simulator, args: ['--stacks', '1', get_option('b_sanitize') == 'none' ? '900' : '200'],
  suite: 'sim', timeout: 300)

foreach name : ['rules', 'corners', 'epochs', 'journal', 'recovery', 'writers', 'compress']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka, sim]),
    suite: 'sim', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}, timeout: 120)
endforeach

read_cache_rig = declare_dependency(
  link_with: static_library('read_cache_rig', 'read_cache_rig.c', dependencies: checked_core), dependencies: sim_stores)
test('read cache', executable('test_read_cache', 'test_read_cache.c', dependencies: [cmocka, read_cache_rig]),
  suite: 'sim', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}, timeout: 120)
test('read cache seeds', executable('read_cache_seeds', 'read_cache_seeds.c', dependencies: read_cache_rig),
  args: ['1', get_option('b_sanitize') == 'none' ? '1000' : '200'], suite: 'sim', timeout: 300)

overlay_seeds = executable('overlay_seeds', 'overlay_seeds.c', dependencies: sim)
test('compressed overlay seeds', overlay_seeds,
  args: ['--compress', '1', get_option('b_sanitize') == 'none' ? '100' : '50'], suite: 'sim', timeout: 300)
test('overlay seeds', overlay_seeds,
  args: ['1', get_option('b_sanitize') == 'none' ? '300' : '80'], suite: 'sim', timeout: 300)

write_log_rig = declare_dependency(
  link_with: static_library('write_log_rig', 'write_log_rig.c', dependencies: checked_core), dependencies: sim_stores)
test('write log', executable('test_write_log', 'test_write_log.c', dependencies: [cmocka, write_log_rig]),
  suite: 'sim', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}, timeout: 120)
test('write log seeds', executable('write_log_seeds', 'write_log_seeds.c', dependencies: write_log_rig),
  args: ['1', get_option('b_sanitize') == 'none' ? '1500' : '200'], suite: 'sim', timeout: 300)

# The wrapper in testbed.c can put one window, shared by all stores, in the place of their own.
testbed = declare_dependency(
  link_with: static_library('testbed', 'flood.c', 'load.c', 'testbed.c', 'timed_store.c', 'traces.c',
    dependencies: checked_core),
  link_args: '-Wl,--wrap=pacer_admit_bytes', dependencies: [sim, cc.find_library('m')])
executable('figures', 'figures.c', dependencies: testbed)
foreach name : ['pacing', 'cost', 'speculation', 'pageout', 'lag']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka, testbed]),
    suite: 'sim', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}, timeout: 300)
endforeach
