cli_needs = [server, dependency('smartcols')]
cli_sources = files(
  'arguments.c',
  'client.c',
  'list.c',
  'main.c',
  'report.c',
  'restart.c',
  'serve.c',
  'status.c',
  'stop.c',
  'sync.c',
  'table.c',
)
