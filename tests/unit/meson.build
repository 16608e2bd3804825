cmocka = dependency('cmocka')

# test_NAME.c, and the highest folder that it uses.
unit_tests = {
  'loop': base,
}

foreach name, needs : unit_tests
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [cmocka, needs]),
    suite: 'unit', protocol: 'tap', env: {'CMOCKA_MESSAGE_OUTPUT': 'TAP'}, timeout: 120)
endforeach
