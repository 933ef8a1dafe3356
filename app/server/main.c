/* The ferrule program: its flags, and its life from start to signal. */
#include <errno.h>
#include <getopt.h>
#include <locale.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "app/server/server.h"
#include "vhost/vhost.h"

#define DEFAULT_RPC_PATH "/var/tmp/spdk.sock"
#define EXIT_USAGE 2
#define FLAG_DISK 256

static const char usage[] =
	"Usage: ferrule [--disk NAME=SOURCE[,OPTION...]]... [-c FILE] [FLAG...]\n"
	"Serves disks to QEMU over vhost-user-blk.\n"
	"\n"
	"      --disk NAME=SOURCE  serve SOURCE on the socket DIR/NAME, and print QEMU's "
	"arguments\n"
	"  -c, --config FILE       run the calls of a JSON config (also --json)\n"
	"  -m, --cpumask MASK      the cores that poll: hex, or a list such as [0,2-3]\n"
	"                          (default: the first core that the process may use)\n"
	"  -S, --socket-dir DIR    the directory of vhost sockets (default: the working one)\n"
	"  -r, --rpc-socket PATH   the JSON-RPC socket\n"
	"                          (default: $FERRULE_RPC_SOCKET, or " DEFAULT_RPC_PATH ")\n"
	"  -h, --help              print this text\n"
	"  -v, --version           print the version\n"
	"\n"
	"SOURCE is the path of a raw image or a block device (write a comma in it twice),\n"
	"ram:SIZE or null:SIZE. Its options:\n"
	"  ro                      read-only\n"
	"  serial=TEXT             the serial number that the guest sees (default: NAME)\n"
	"  block-size=SIZE         such as 4096 (default: the device's own, or 512)\n"
	"  engine=aio|uring        how a path is read and written (default: aio)\n"
	"  raw                     serve a file although it looks like a qcow2 image\n"
	"  mounted                 serve a block device although the host has mounted it\n"
	"  shared                  write an image that another server writes, for a migration\n"
	"\n"
	"Example: ferrule --disk vm0=disk.img --disk scratch=ram:1G\n";

static const struct option flags[] = {
	{ "disk", required_argument, NULL, FLAG_DISK },
	{ "config", required_argument, NULL, 'c' },
	{ "json", required_argument, NULL, 'c' },
	{ "cpumask", required_argument, NULL, 'm' },
	{ "socket-dir", required_argument, NULL, 'S' },
	{ "rpc-socket", required_argument, NULL, 'r' },
	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },
	{ 0 },
};

static struct {
	const char *config;
	const char *cpumask;
	const char *socket_dir;
	const char *rpc_path;
	struct server_disk disks[VHOST_MAX_CONTROLLERS];
	size_t disk_count;
} options;

static sem_t stop_requested;

static int add_disk(char *text)
{
	char *equals = strchr(text, '=');

	if (!equals || equals == text)
		return core_fail(-EINVAL,
				 "--disk %s: the disk has no name; write NAME=SOURCE, such "
				 "as vm0=disk.img",
				 text);
	if (options.disk_count == VHOST_MAX_CONTROLLERS)
		return core_fail(-E2BIG, "--disk: a server has at most %d disks; start another",
				 VHOST_MAX_CONTROLLERS);

	/* A copy, so that ps goes on showing the whole argument. */
	char *name = strndup(text, equals - text);

	if (!name)
		return core_fail(-ENOMEM, "--disk %s: out of memory", text);
	options.disks[options.disk_count++] =
		(struct server_disk){ .name = name, .source = equals + 1 };
	return 0;
}

static int set_once(const char **option, int letter)
{
	if (*option)
		return core_fail(-EINVAL, "-%c is given twice; remove one", letter);
	if (!optarg[0])
		return core_fail(-EINVAL, "-%c has an empty value; see ferrule --help", letter);
	*option = optarg;
	return 0;
}

static int unknown_flag(const char *word)
{
	struct control_guess guess = { .word = word + strspn(word, "-") };

	for (const struct option *flag = flags; flag->name; flag++)
		control_guess_offer(&guess, flag->name);
	if (guess.best)
		return core_fail(-EINVAL, "unknown flag %s; did you mean --%s?", word, guess.best);
	return core_fail(-EINVAL, "unknown flag %s; see ferrule --help", word);
}

/* Returns 1 if there is nothing left to do. */
static int parse_flag(int letter, const char *word)
{
	switch (letter) {
	case FLAG_DISK:
		return add_disk(optarg);
	case 'c':
		return set_once(&options.config, letter);
	case 'm':
		return set_once(&options.cpumask, letter);
	case 'S':
		return set_once(&options.socket_dir, letter);
	case 'r':
		return set_once(&options.rpc_path, letter);
	case 'h':
		fputs(usage, stdout);
		return 1;
	case 'v':
		puts("Ferrule v" FERRULE_VERSION);
		return 1;
	case ':':
		return core_fail(-EINVAL, "%s needs a value; see ferrule --help", word);
	default:
		return unknown_flag(word);
	}
}

static int parse_flags(int argc, char **argv)
{
	while (optind < argc) {
		const char *word = argv[optind];
		int letter = getopt_long(argc, argv, "+:c:m:S:r:hv", flags, NULL);
		int rc;

		if (letter < 0)
			break;
		if ((rc = parse_flag(letter, word)) != 0)
			return rc;
	}
	if (optind < argc)
		return core_fail(-EINVAL,
				 "unexpected argument %s; give a disk as --disk NAME=SOURCE "
				 "and a config as -c FILE",
				 argv[optind]);
	return 0;
}

static void request_stop(int signal_number)
{
	sem_post(&stop_requested);
}

static void prepare_process(void)
{
	/* Without SA_RESTART, so that a start which waits on a pipe can be interrupted. */
	struct sigaction stop = { .sa_handler = request_stop };
	struct rlimit files;

	sem_init(&stop_requested, 0, 0);
	sigaction(SIGINT, &stop, NULL);
	sigaction(SIGTERM, &stop, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	/* Each queue of each guest takes several descriptors. */
	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
	/* RPC replies are checked as UTF-8, whatever the user's locale. */
	setlocale(LC_CTYPE, "C.UTF-8");
}

static void wait_for_stop(void)
{
	while (sem_wait(&stop_requested) < 0)
		continue;
	/* A second signal must not interrupt the drain. */
	signal(SIGINT, SIG_IGN);
	signal(SIGTERM, SIG_IGN);
}

static int choose_cores(cpu_set_t *cores)
{
	bool found = false;

	if (options.cpumask)
		return core_cpuset_parse(options.cpumask, cores);
	if (sched_getaffinity(0, sizeof(*cores), cores) < 0)
		return core_fail(-errno, "cannot tell which cores to use: %m; name them with -m");
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (found)
			CPU_CLR(cpu, cores);
		found |= CPU_ISSET(cpu, cores);
	}
	return 0;
}

/* Sets *moved_to if the default path was taken, and the socket went beside the first disk's. */
static int listen_rpc(char **moved_to)
{
	const char *usual = getenv("FERRULE_RPC_SOCKET");
	bool may_move = !options.rpc_path && options.disk_count > 0;

	if (!options.rpc_path)
		options.rpc_path = usual && usual[0] ? usual : DEFAULT_RPC_PATH;

	int rc = server_rpc_listen(options.rpc_path);

	if (rc < 0 && may_move && (*moved_to = server_socket_path(options.disks[0].name, ".rpc")))
		return server_rpc_listen(*moved_to);
	return rc;
}

static int start_serving(void)
{
	CORE_AUTO_FREE char *moved_to = NULL;
	int rc = listen_rpc(&moved_to);

	/* The config comes between, so that it can stack layers on these bdevs. */
	for (size_t i = 0; i < options.disk_count && rc == 0; i++)
		rc = server_disk_open(&options.disks[i]);
	if (options.config && rc == 0)
		rc = control_config_load(options.config);
	for (size_t i = 0; i < options.disk_count && rc == 0; i++)
		rc = server_disk_serve(&options.disks[i]);
	if (rc < 0)
		return rc;

	if (moved_to)
		core_log(CORE_LOG_NOTICE, "%s is taken, so this server's RPC socket is %s",
			 options.rpc_path, moved_to);
	core_log(CORE_LOG_NOTICE, "Ferrule v" FERRULE_VERSION " is ready, with RPC on %s%s",
		 moved_to ? moved_to : options.rpc_path,
		 options.disk_count ? "; give QEMU these arguments, with the guest's memory size "
				      "for each 1G:"
				    : "");
	core_log_flush();
	if (options.disk_count)
		server_disks_print_qemu_args(options.disks, options.disk_count, stdout);
	return server_rpc_start();
}

/* Logs a failure before the clean-up after it can replace the message. */
static int report(int rc)
{
	if (rc < 0)
		core_log(CORE_LOG_ERROR, "%s", core_error());
	return rc;
}

static int run(void)
{
	cpu_set_t cores;
	int rc;

	if ((rc = server_socket_dir_set(options.socket_dir)) < 0 ||
	    (rc = choose_cores(&cores)) < 0 || (rc = core_start(&cores)) < 0)
		return report(rc);
	if ((rc = report(vhost_start())) == 0) {
		if ((rc = report(start_serving())) == 0)
			wait_for_stop();
		server_rpc_stop();
		/* Again, since the last RPC calls may have injected new faults. */
		control_end_waits();
		vhost_stop();
		control_stop();
	}
	core_stop();
	return rc;
}

int main(int argc, char **argv)
{
	int rc = report(parse_flags(argc, argv));

	if (rc != 0)
		return rc < 0 ? EXIT_USAGE : EXIT_SUCCESS;
	prepare_process();
	control_methods_add(server_vhost_methods);
	return run() < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
