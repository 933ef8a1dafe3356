pool_tests = executable(
  'unit-pool',
  'pool_crashes.c',
  'pool_device.c',
  'pool_faults.c',
  'pool_races.c',
  'pool_rig.c',
  'pool_stored.c',
  'pool_volumes.c',
  '../bdev/bdev_support.c',
  c_args: '-DTEST_DATA="@0@"'.format(meson.project_source_root() / 'tests/data'),
  dependencies: [unit, bdev],
)
test('pool', pool_tests, suite: 'pool', timeout: 300)

executable('bench-pool', 'pool_bench.c', dependencies: bdev)
