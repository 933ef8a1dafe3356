# Everything but vhost, so that benchmarks can make bdevs as the server does.
control_sources = files(
  'control/await.c',
  'control/bdev_methods.c',
  'control/config.c',
  'control/discovery.c',
  'control/framework_methods.c',
  'control/json.c',
  'control/keyring.c',
  'control/layer_methods.c',
  'control/method.c',
  'control/multipath_methods.c',
  'control/nvme_methods.c',
  'control/nvme_options.c',
  'control/nvme_report.c',
  'control/param.c',
  'control/qos_methods.c',
  'control/record.c',
  'control/report_methods.c',
  'control/runtime_methods.c',
  'control/saved.c',
  'control/saved_rules.c',
  'control/source.c',
  'control/source_nvme.c',
  'control/split_methods.c',
  'control/stats_methods.c',
)
control_dependencies = [
  bdev,
  nvmf_initiator,
  dependency('libcrypto'),
  dependency('json-c', version: '>= 0.15'),
]
control = declare_dependency(
  link_with: static_library('control', control_sources, dependencies: control_dependencies),
  dependencies: control_dependencies,
)

server_sources = files(
  'json_strict.c',
  'qemu.c',
  'server/access.c',
  'server/disk.c',
  'server/flags.c',
  'server/identity.c',
  'server/metrics.c',
  'server/metrics_page.c',
  'server/rpc.c',
  'server/rpc_socket.c',
  'server/state.c',
  'server/vhost_methods.c',
)
server_dependencies = [control, vhost, dependency('libevent'), dependency('libsystemd')]
server = declare_dependency(
  link_with: static_library('server', server_sources, dependencies: server_dependencies),
  dependencies: server_dependencies,
)
executable('ferrule', 'server/main.c', dependencies: server, install: true)

perf_sources = files(
  'perf/job.c',
  'perf/local.c',
  'perf/main.c',
  'perf/options.c',
  'perf/report.c',
  'perf/run.c',
  'perf/target_bdev.c',
  'perf/target_nvme.c',
  'perf/target_vhost.c',
  'perf/verify.c',
  'perf/vhost_link.c',
)
executable('ferrule-perf', perf_sources, dependencies: control, install: true)

if get_option('fio_source') != ''
  # After the system's headers, some of whose names fio also uses.
  fio_source = meson.project_source_root() / get_option('fio_source')
  if not import('fs').exists(fio_source / 'config-host.h')
    error(fio_source, 'has no config-host.h; run tools/fio-source, or ./configure there')
  endif
  fio_exports = files('fio/exports.map')
  shared_module(
    'ferrule-fio',
    files('fio/check.c', 'fio/engine.c', 'fio/job.c', 'fio/run.c'),
    name_prefix: '',
    c_args: ['-idirafter', fio_source],
    # fio unloads an engine between jobs, while our threads go on.
    link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'fio/exports.map'],
    link_depends: fio_exports,
    dependencies: control,
    install: true,
    install_dir: get_option('libdir') / 'ferrule',
  )
endif
