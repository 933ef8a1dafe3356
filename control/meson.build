control_sources = files(
  'claim.c',
  'config.c',
  'export.c',
  'framework_methods.c',
  'json.c',
  'json_parse.c',
  'json_strict.c',
  'keyring.c',
  'lacking.c',
  'lifecycle.c',
  'load.c',
  'method.c',
  'metrics_page.c',
  'need.c',
  'object.c',
  'param.c',
  'predecessor.c',
  'print.c',
  'rpc.c',
  'rpc_socket.c',
  'runtime_methods.c',
  'source.c',
  'source_plan.c',
  'state.c',
  'state_load.c',
  'successor.c',
  'supervisor.c',
  'takeover_link.c',
  'transaction.c',
)
control_dependencies = [core, dependency('uuid'), dependency('json-c', version: '>= 0.15')]
control = declare_dependency(
  link_with: static_library('control', control_sources, dependencies: control_dependencies),
  dependencies: control_dependencies,
)
# Apart, so that only the server links libevent.
control_metrics = declare_dependency(sources: files('metrics.c'), dependencies: [control, dependency('libevent')])
