cunit = dependency('cunit')
unit = declare_dependency(
  link_whole: static_library('unit', 'harness/unit.c', dependencies: [core, cunit]),
  dependencies: [core, cunit],
)

# Each suite is one program, made of FOLDER/NAME.c for each of its names.
suites = {
  'core': [[core], 'core', ['core_basics', 'core_library', 'core_patience', 'core_reactor', 'core_stand_in']],
  'vhost': [[vhost], 'vhost', ['vhost_balance', 'vhost_coalesce', 'vhost_ring', 'vhost_transport']],
  'bdev': [[bdev], 'bdev', ['bdev_layer', 'bdev_rate', 'bdev_support']],
  'sectors': [[bdev], 'bdev', ['bdev_sectors', 'bdev_support']],
  'backends': [[bdev], 'bdev', ['bdev_stack', 'bdev_support', 'host_pages']],
  'file': [
    [bdev],
    'bdev',
    ['bdev_extents', 'bdev_file', 'bdev_file_systems', 'bdev_health', 'bdev_support', 'image'],
  ],
  'nvme': [
    [bdev],
    'nvme',
    [
      'nvme_io',
      'nvme_faults',
      'nvme_paths',
      'nvme_drives',
      'nvme_targets',
      'nvme_rig',
      'nvme_sim',
      '../bdev/bdev_support',
    ],
  ],
  'multipath': [[bdev, nvmf_initiator], 'nvme', ['nvme_choice', 'nvme_logs']],
  'tcp': [[nvmf_initiator], 'nvmf_initiator', ['nvmf_tcp', 'nvmf_tcp_wakeup', 'nvmf_identity']],
  'auth': [[nvmf_common], 'nvmf_target', ['nvmf_auth', '../../nvmf_target/auth']],
  'secret': [[nvmf_common], 'nvmf_common', ['nvmf_secret', 'nvmf_tls']],
}
foreach suite, parts : suites
  sources = []
  foreach name : parts[2]
    sources += parts[1] / name + '.c'
  endforeach
  program = executable('unit-' + suite, sources, dependencies: [unit, parts[0]])
  test(suite, program, suite: suite, timeout: 300)
endforeach

# Its guest is ferrule-perf's virtio driver.
handle_sources = ['vhost/vhost_handle.c', '../app/perf/target_vhost.c', '../app/perf/vhost_link.c']
test('handle', executable('unit-handle', handle_sources, dependencies: [unit, vhost]), timeout: 300)

executable('bench-nvme', 'nvme/nvme_bench.c', 'nvme/nvme_sim.c', dependencies: bdev)
executable('bench-xts', 'bdev/xts_bench.c', dependencies: bdev)

subdir('pool')

if get_option('fuzz')
  subdir('fuzz')
endif
