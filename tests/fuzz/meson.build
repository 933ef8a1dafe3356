# Each target is made of NAME.c, and has its libraries and the number of inputs that CI gives it.
# NAME.dict, if there is one, holds pieces of good inputs.
filtered_calls = declare_dependency(
  link_args: '-Wl,--wrap=control_call_run,--wrap=control_call,--wrap=control_seek',
)
fuzzers = {
  'rpc': [[modules, vhost_control, filtered_calls], 1000],
  'vhost_ring': [[vhost], 40000],
  'vhost_messages': [[vhost], 2000],
  'nbd': [[nbd], 1500],
  'nvme_logs': [[nvmf_initiator], 100000],
  'nvmf_target': [[nvmf_target], 600],
  'nvmf_tcp': [[nvmf_initiator], 100000],
  'qcow2': [[bdev], 5000],
}
foreach name, parts : fuzzers
  fuzzer = executable(name, name + '.c', dependencies: parts[0], link_args: '-fsanitize=fuzzer')
  args = ['-seed=1', '-max_len=512', '-len_control=0', '-runs=@0@'.format(parts[1])]
  if import('fs').exists(name + '.dict')
    args += '-dict=' + meson.current_source_dir() / name + '.dict'
  endif
  test(name, fuzzer, args: args, suite: 'fuzz', timeout: 300)
endforeach
