# Everything but vhost, so that benchmarks can make bdevs as the server does.
modules = declare_dependency(
  link_with: static_library('modules', 'modules.c', dependencies: bdev_control),
  dependencies: bdev_control,
)

executable(
  'ferrule',
  files(
    'check.c',
    'closer.c',
    'detach.c',
    'flags.c',
    'main.c',
    'qemu.c',
    'qemu_arguments.c',
    'service.c',
    'stop_watch.c',
  ),
  dependencies: [modules, vhost_control, nvmf_target_control, nbd_control, control_metrics, dependency('libsystemd')],
  install: true,
)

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
executable('ferrule-perf', perf_sources, dependencies: modules, install: true)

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
    dependencies: modules,
    install: true,
    install_dir: get_option('libdir') / 'ferrule',
  )
endif
