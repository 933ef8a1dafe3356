/* The command line: Ferrule's own flags, and those of SPDK's vhost. */
#include "app/flags.h"

#include <errno.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#include "app/qemu.h"
#include "bdev/modules/nvme/rpc.h"
#include "control/control.h"
#include "vhost/rpc.h"

struct server_options server_options;

static const char usage[] =
	"Usage: ferrule [--disk NAME=SOURCE[,OPTION...]]... [-c FILE] [FLAG...]\n"
	"Serves disks to QEMU over vhost-user-blk.\n"
	"\n"
	"      --disk NAME=SOURCE  serve SOURCE on the socket DIR/NAME, and print QEMU's "
	"arguments\n"
	"      --pool NAME=SOURCE  open the pool on SOURCE, or make it if that is blank\n"
	"      --export DISK=URL   also serve DISK at URL[,OPTION...]\n"
	"      --qemu-version X.Y  the QEMU that these are for (default: the installed one)\n"
	"  -c, --config FILE       run the calls of a JSON config (also --json)\n"
	"      --state-file PATH   keep changes there, and restore them at start in place of -c\n"
	"      --metrics [IP:]PORT serve Prometheus metrics at /metrics (default IP: 127.0.0.1)\n"
	"  -m, --cpumask MASK      the cores that poll: hex, or a list such as 2-3 or [0,2]\n"
	"                          (default: the first core that the process may use)\n"
	"      --poll MODE         always: lowest latency, and whole cores; never: least CPU;\n"
	"                          adaptive (the default): poll only through short waits\n"
	"  -S, --socket-dir DIR    the directory of vhost sockets (default: the working one)\n"
	"      --socket-owner USER, --socket-group GROUP, --socket-mode OCTAL\n"
	"                          who may connect to them (with a group, the mode is 0660)\n"
	"  -r, --rpc-socket PATH   the JSON-RPC socket\n"
	"                          (default: $FERRULE_RPC_SOCKET, or " SERVER_RPC_PATH ")\n"
	"      --no-rpc-server     have no RPC socket\n"
	"      --rpcs-allowed A,B  answer only these methods\n"
	"      --takeover          take the place of the running server that has these flags\n"
	"      --wait-for-rpc      make no disk before framework_start_init is called\n"
	"      --check             only check the flags, and the state file or config\n"
	"      --detach            go on in the background; the command ends once it is ready\n"
	"  -f, --pid-file FILE     write the process id there\n"
	"  -L, --logflag NAME      log everything; --silence-noticelog logs only trouble\n"
	"  -h, --help              print this text\n"
	"  -v, --version           print the version\n"
	"The other flags of SPDK's vhost are accepted too.\n"
	"\n";

struct flag {
	const char *name;
	char letter;
	int argument;
	/* One of these three, or none for a flag that only tunes SPDK. */
	const char **text;
	bool *set;
	int (*take)(const char *value); /* returns 1 if there is nothing left to do */
};

static int add_disk(const char *text)
{
	if (server_options.disk_count == VHOST_MAX_CONTROLLERS)
		return core_fail(-E2BIG, "--disk: a server has at most %d disks; start another",
				 VHOST_MAX_CONTROLLERS);
	server_options.disks[server_options.disk_count] = text;
	return vhost_disk_parse(text, &server_options.disk_names[server_options.disk_count++],
				&text);
}

static int add_pool(const char *text)
{
	if (server_options.pool_count == SERVER_POOL_FLAGS_MAX)
		return core_fail(-E2BIG, "--pool is given over %d times; use a config",
				 SERVER_POOL_FLAGS_MAX);
	if (!strchr(text, '='))
		return core_fail(-EINVAL, "--pool %s: it has no name; write NAME=SOURCE", text);
	server_options.pools[server_options.pool_count++] = text;
	return 0;
}

static int add_export(const char *text)
{
	size_t name_length = strcspn(text, "=/");

	if (server_options.export_count == CORE_ARRAY_SIZE(server_options.exports))
		return core_fail(-E2BIG, "--export is given over %zu times; use a config",
				 server_options.export_count);
	if (!name_length || text[name_length] != '=')
		return core_fail(-EINVAL, "--export %s: it names no disk; write DISK=URL", text);
	server_options.exports[server_options.export_count++] = text;
	return 0;
}

static int print_help(const char *value)
{
	fputs(usage, stdout);
	control_source_print_help(stdout);
	puts("\nExample: ferrule --disk vm0=disk.img --disk scratch=ram:1G");
	return 1;
}

static int print_version(const char *value)
{
	puts("Ferrule v" FERRULE_VERSION);
	return 1;
}

static int log_more(const char *component)
{
	core_log_set_level(CORE_LOG_DEBUG);
	return 0;
}

static int log_less(const char *value)
{
	core_log_set_level(CORE_LOG_WARNING);
	return 0;
}

static int never_poll(const char *value)
{
	return vhost_poll_mode_set_default("never");
}

static int allow_drive(const char *address)
{
	return nvme_rpc_list_drive(address, true);
}

static int block_drive(const char *address)
{
	return nvme_rpc_list_drive(address, false);
}

#define TEXT(field) required_argument, .text = &server_options.field
#define SWITCH(field) no_argument, .set = &server_options.field
#define TAKE(argument, function) argument##_argument, .take = (function)
#define IGNORED(argument) argument##_argument, .take = NULL

static const struct flag flags[] = {
	{ "disk", 0, TAKE(required, add_disk) },
	{ "pool", 0, TAKE(required, add_pool) },
	{ "export", 0, TAKE(required, add_export) },
	{ "qemu-version", 0, TAKE(required, qemu_set_version) },
	{ "config", 'c', TEXT(config) },
	{ "json", 0, TEXT(config) },
	{ "cpumask", 'm', TEXT(cpumask) },
	{ "lcores", 0, TEXT(lcores) },
	{ "poll", 0, TAKE(required, vhost_poll_mode_set_default) },
	{ "interrupt-mode", 0, TAKE(no, never_poll) },
	{ "socket-dir", 'S', TEXT(socket_dir) },
	{ "socket-owner", 0, TEXT(socket_owner) },
	{ "socket-group", 0, TEXT(socket_group) },
	{ "socket-mode", 0, TEXT(socket_mode) },
	{ "rpc-socket", 'r', TEXT(rpc_path) },
	{ "no-rpc-server", 0, SWITCH(no_rpc) },
	{ "rpcs-allowed", 0, TEXT(rpcs_allowed) },
	{ "takeover", 0, SWITCH(takeover) },
	{ "wait-for-rpc", 0, SWITCH(wait_for_rpc) },
	{ "json-ignore-init-errors", 0, SWITCH(ignore_errors) },
	{ "state-file", 0, TEXT(state_file) },
	{ "metrics", 0, TEXT(metrics) },
	{ "pci-allowed", 'A', TAKE(required, allow_drive) },
	{ "pci-whitelist", 'W', TAKE(required, allow_drive) },
	{ "pci-blocked", 'B', TAKE(required, block_drive) },
	{ "pci-blacklist", 0, TAKE(required, block_drive) },
	{ "check", 0, SWITCH(check) },
	{ "detach", 0, SWITCH(detach) },
	{ "pid-file", 'f', TEXT(pid_file) },
	{ "logflag", 'L', TAKE(required, log_more) },
	{ "silence-noticelog", 0, TAKE(no, log_less) },
	{ "help", 'h', TAKE(no, print_help) },
	{ "version", 'v', TAKE(no, print_version) },

	{ "base-virtaddr", 0, IGNORED(required) },
	{ "disable-cpumask-locks", 0, IGNORED(no) },
	{ "enforce-numa", 0, IGNORED(no) },
	{ "env-context", 0, IGNORED(required) },
	{ "huge-dir", 0, IGNORED(required) },
	{ "huge-unlink", 'R', IGNORED(no) },
	{ "iova-mode", 0, IGNORED(required) },
	{ "limit-coredump", 'd', IGNORED(no) },
	{ "main-core", 'p', IGNORED(required) },
	{ "master-core", 0, IGNORED(required) },
	{ "max-delay", 0, IGNORED(required) },
	{ "mem-channels", 'n', IGNORED(required) },
	{ "mem-size", 's', IGNORED(required) },
	{ "msg-mempool-size", 0, IGNORED(required) },
	{ "no-huge", 0, IGNORED(no) },
	{ "no-pci", 'u', IGNORED(no) },
	{ "num-trace-entries", 0, IGNORED(required) },
	{ "shm-id", 'i', IGNORED(required) },
	{ "single-file-segments", 'g', IGNORED(no) },
	{ "tpoint-group", 'e', IGNORED(required) },
	{ "tpoint-group-mask", 0, IGNORED(required) },
	{ "vfio-vf-token", 0, IGNORED(required) },
};

#define FLAG_COUNT CORE_ARRAY_SIZE(flags)

/* What getopt_long() returns for the flag. */
static int flag_code(const struct flag *flag)
{
	return flag->letter ?: 256 + (int)(flag - flags);
}

static int unknown_flag(const char *word)
{
	CORE_AUTO_FREE char *name = strndup(word, strcspn(word, "="));
	struct control_guess guess = { .word = name ? name + strspn(name, "-") : word };

	for (size_t i = 0; i < FLAG_COUNT; i++)
		control_guess_offer(&guess, flags[i].name);
	if (guess.best)
		return core_fail(-EINVAL, "unknown flag %s; did you mean --%s?", word, guess.best);
	return core_fail(-EINVAL, "unknown flag %s; see ferrule --help", word);
}

static int take_flag(int code, const char *word)
{
	const struct flag *flag = flags;

	if (code == ':')
		return core_fail(-EINVAL, "%s needs a value; see ferrule --help", word);
	while (flag_code(flag) != code)
		if (++flag == flags + FLAG_COUNT)
			return unknown_flag(word);
	if (flag->set)
		*flag->set = true;
	if (!flag->text)
		return flag->take ? flag->take(optarg) : 0;
	if (*flag->text)
		return core_fail(-EINVAL, "--%s is given twice; remove one", flag->name);
	if (!optarg[0])
		return core_fail(-EINVAL, "--%s has an empty value; see ferrule --help",
				 flag->name);
	*flag->text = optarg;
	return 0;
}

static int check_together(const struct server_options *options)
{
	if (options->cpumask && options->lcores)
		return core_fail(-EINVAL, "-m and --lcores both name the cores; remove one");
	if (options->takeover && options->no_rpc)
		return core_fail(-EINVAL,
				 "--takeover needs the RPC socket; remove --no-rpc-server");
	if (options->wait_for_rpc && options->no_rpc)
		return core_fail(
			-EINVAL,
			"--wait-for-rpc would wait for ever with --no-rpc-server; remove one");
	if (options->metrics && control_metrics_check(options->metrics) < 0)
		return -EINVAL;
	return vhost_access_set_default(options->socket_owner, options->socket_group,
					options->socket_mode);
}

/* A map such as 0-3 or (0,1)@(4-5),2@6 puts DPDK's lcores on cores; only the cores matter here. */
static int parse_lcores(const char *map, cpu_set_t *cores)
{
	CORE_AUTO_FREE char *list = calloc(1, strlen(map) + 3);
	size_t length = 1, item = 1;
	int depth = 0;

	if (!list)
		return core_fail(-ENOMEM, "--lcores: out of memory");
	list[0] = '[';
	for (const char *c = map; *c; c++) {
		depth += (*c == '(') - (*c == ')');
		if (*c == '@')
			length = item;
		else if (!strchr("()[]", *c))
			list[length++] = *c;
		if (*c == ',' && depth == 0)
			item = length;
	}
	memcpy(list + length, "]", 2);
	if (depth != 0 || core_cpuset_parse(list, cores) < 0)
		return core_fail(-EINVAL,
				 "--lcores %s names no cores; write a map such as 0-1 or 0@4,1@5",
				 map);
	return 0;
}

static int choose_cores(cpu_set_t *cores)
{
	bool found = false;

	if (server_options.cpumask)
		return core_cpuset_parse(server_options.cpumask, cores);
	if (server_options.lcores)
		return parse_lcores(server_options.lcores, cores);
	if (sched_getaffinity(0, sizeof(*cores), cores) < 0)
		return core_fail(-errno, "cannot tell which cores to use: %m; name them with -m");
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (found)
			CPU_CLR(cpu, cores);
		found |= CPU_ISSET(cpu, cores);
	}
	return 0;
}

int server_flags_parse(int argc, char **argv)
{
	struct option names[FLAG_COUNT + 1] = { 0 };
	char letters[2 * FLAG_COUNT + 3] = "+:", *next = letters + 2;

	for (size_t i = 0; i < FLAG_COUNT; i++) {
		names[i] = (struct option){ flags[i].name, flags[i].argument, NULL,
					    flag_code(&flags[i]) };
		if (flags[i].letter)
			*next++ = flags[i].letter;
		if (flags[i].letter && flags[i].argument)
			*next++ = ':';
	}
	while (optind < argc) {
		const char *word = argv[optind];
		int code = getopt_long(argc, argv, letters, names, NULL);
		int rc;

		if (code < 0)
			break;
		if ((rc = take_flag(code, word)) != 0)
			return rc;
	}
	if (optind < argc)
		return core_fail(-EINVAL,
				 "unexpected argument %s; give a disk as --disk NAME=SOURCE "
				 "and a config as -c FILE",
				 argv[optind]);
	return check_together(&server_options) ?: choose_cores(&server_options.cores);
}
