# Each target is made of NAME.c, and has its libraries and the number of inputs that CI gives it.
fuzzers = {
  'nvmf_tcp': [[nvmf_initiator], 40000],
}
foreach name, parts : fuzzers
  fuzzer = executable(name, name + '.c', dependencies: parts[0], link_args: '-fsanitize=fuzzer')
  test(name, fuzzer, args: ['-seed=1', '-runs=@0@'.format(parts[1])], suite: 'fuzz', timeout: 300)
endforeach
