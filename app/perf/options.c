/* The command line. Short flags mean what they mean to SPDK's bdevperf. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "app/perf/perf.h"
#include "control/control.h"

#define ONLY_SPDKS "SPDK's bdevperf has it, and ferrule-perf does not"
#define SECONDS_MAX 1e9
#define IO_SIZE_MAX (64 * CORE_MIB)

static const char usage[] =
	"Usage: ferrule-perf [OPTION]... [SOCKET]...\n"
	"Measures vhost-user-blk sockets as their client, or bdevs and NVMe drives directly.\n"
	"\n"
	"Targets:\n"
	"  SOCKET                  a disk of any vhost-user-blk server\n"
	"      --disk SOURCE       a path, ram:SIZE, null:SIZE or URI, as for ferrule; repeatable\n"
	"  -r, --nvme SOURCE       an NVMe drive or target, spelt as for ferrule, on the\n"
	"                          driver itself with no bdev between; repeatable\n"
	"  -c, --config FILE       the bdevs of a JSON config\n"
	"  -T, --bdev NAME         only this bdev; repeatable (default: all)\n"
	"\n"
	"Load:\n"
	"  -w, --pattern NAME      read or randread (the default); or one that OVERWRITES the\n"
	"                          targets: write, randwrite, rw, randrw, verify, or\n"
	"                          discard (half discards and half writes, on sockets)\n"
	"  -M, --read-percent N    reads in rw, randrw and verify (50)\n"
	"  -q, --depth N           requests in flight on each queue (32)\n"
	"  -o, --io-size SIZE      bytes in a request (4k)\n"
	"  -t, --time SECONDS      how long to measure (5)\n"
	"      --warmup SECONDS    how long to run before that (0)\n"
	"      --ios N             end after N requests on each queue\n"
	"      --rate IOPS         offer this load, over all queues (default: no limit)\n"
	"      --seed N            for offsets and the mix (1)\n"
	"\n"
	"Client:\n"
	"  -m, --cpumask MASK      cores, as 0x6 or 1-2 (default: the last one allowed)\n"
	"      --queues N          queues for each target, dealt out to the cores (1)\n"
	"  -C, --all-cores         one queue on each core for each target\n"
	"      --batch N           completions to take before submitting again (32)\n"
	"      --interrupts        wait for interrupts and offer EVENT_IDX, as a Linux guest does\n"
	"      --wait              wait for a socket that does not listen yet\n"
	"  -k, --timeout SECONDS   give up on a target that answers nothing for this long (30)\n"
	"\n"
	"Output:\n"
	"  -S, --progress SECONDS  print a line this often, on standard error\n"
	"      --json              print the results as JSON\n"
	"  -h, --help\n"
	"  -v, --version\n"
	"\n"
	"A count may be written as 10k or 2M, and a time as 500ms or 2m. Ctrl-C prints the "
	"results\n"
	"so far. Exit status: 0 success, 1 an I/O error, a mismatch or an unusable target, 2 a "
	"bad\n"
	"command line, 130 interrupted.\n";

enum {
	OPT_DISK = 256,
	OPT_WARMUP,
	OPT_IOS,
	OPT_RATE,
	OPT_SEED,
	OPT_QUEUES,
	OPT_BATCH,
	OPT_INTERRUPTS,
	OPT_WAIT,
	OPT_JSON,
};

static const struct option flags[] = {
	{ "disk", required_argument, NULL, OPT_DISK },
	{ "nvme", required_argument, NULL, 'r' },
	{ "config", required_argument, NULL, 'c' },
	{ "bdev", required_argument, NULL, 'T' },
	{ "pattern", required_argument, NULL, 'w' },
	{ "read-percent", required_argument, NULL, 'M' },
	{ "depth", required_argument, NULL, 'q' },
	{ "io-size", required_argument, NULL, 'o' },
	{ "time", required_argument, NULL, 't' },
	{ "warmup", required_argument, NULL, OPT_WARMUP },
	{ "ios", required_argument, NULL, OPT_IOS },
	{ "rate", required_argument, NULL, OPT_RATE },
	{ "seed", required_argument, NULL, OPT_SEED },
	{ "cpumask", required_argument, NULL, 'm' },
	{ "queues", required_argument, NULL, OPT_QUEUES },
	{ "all-cores", no_argument, NULL, 'C' },
	{ "batch", required_argument, NULL, OPT_BATCH },
	{ "interrupts", no_argument, NULL, OPT_INTERRUPTS },
	{ "wait", no_argument, NULL, OPT_WAIT },
	{ "timeout", required_argument, NULL, 'k' },
	{ "progress", required_argument, NULL, 'S' },
	{ "json", no_argument, NULL, OPT_JSON },
	{ "help", no_argument, NULL, 'h' },
	{ "version", no_argument, NULL, 'v' },
	{ 0 },
};

static const struct perf_pattern patterns[] = {
	{ .name = "randread", .read_percent = 100, .random = true },
	{ .name = "read", .read_percent = 100 },
	{ .name = "randwrite", .read_percent = 0, .random = true },
	{ .name = "write", .read_percent = 0 },
	{ .name = "randrw", .read_percent = -1, .random = true },
	{ .name = "rw", .read_percent = -1 },
	{ .name = "verify", .read_percent = -1, .random = true, .verify = true },
	{ .name = "discard", .read_percent = 50, .random = true, .discards = true },
};

static const char *const only_spdks[] = { "unmap", "flush", "write_zeroes", "reset", NULL };

struct parser {
	struct perf_options *options;
	const char *flag; /* the long name of the one being read */
	int read_percent; /* -1: not given */
	bool all_cores;
	int rc;
};

struct unit {
	const char *name;
	double factor;
};

static const struct unit count_units[] = {
	{ "", 1 }, { "k", 1e3 }, { "M", 1e6 }, { "G", 1e9 }, { 0 }
};
static const struct unit time_units[] = { { "", 1 },   { "ms", 1e-3 }, { "s", 1 },    { "sec", 1 },
					  { "m", 60 }, { "min", 60 },  { "h", 3600 }, { 0 } };

static double parse_number(struct parser *parser, const struct unit *unit, double min, double max,
			   bool whole)
{
	char *end;
	long double number = strtold(optarg, &end); /* so that 1.1k comes to a whole double */

	while (unit->name && strcasecmp(end + (*end == ' '), unit->name) != 0)
		unit++;

	double value = (double)(number * unit->factor);

	if (end != optarg && unit->name && value >= min && value <= max &&
	    (!whole || value == (double)(uint64_t)value))
		return value;
	parser->rc = core_fail(-EINVAL, "--%s %s: give a %snumber from %.15g to %.15g",
			       parser->flag, optarg, whole ? "whole " : "", min, max);
	return min;
}

static uint64_t parse_count(struct parser *parser, double min, double max)
{
	return (uint64_t)parse_number(parser, count_units, min, max, true);
}

static uint64_t parse_seconds(struct parser *parser, double min)
{
	return (uint64_t)(parse_number(parser, time_units, min, SECONDS_MAX, false) * CORE_SEC);
}

static uint32_t parse_io_size(struct parser *parser)
{
	uint64_t size = 0;

	if (control_parse_size(optarg, &size) < 0 || size == 0 || size % 512 || size > IO_SIZE_MAX)
		parser->rc = core_fail(-EINVAL,
				       "--io-size %s: give a multiple of 512 up to 64M, such as 4k",
				       optarg);
	return size;
}

static const struct perf_pattern *parse_pattern(struct parser *parser)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(patterns); i++)
		if (strcasecmp(optarg, patterns[i].name) == 0)
			return &patterns[i];
	parser->rc = core_fail(-EINVAL,
			       "--pattern %s: %sgive read, randread, write, randwrite, rw, randrw, "
			       "verify or discard",
			       optarg,
			       control_choice_index(only_spdks, optarg) < 0 ? "" : ONLY_SPDKS "; ");
	return patterns;
}

static void parse_flag(struct parser *parser, int flag)
{
	struct perf_options *options = parser->options;

	switch (flag) {
	case OPT_DISK:
		options->disks.items[options->disks.count++] = optarg;
		break;
	case 'r':
		options->namespaces.items[options->namespaces.count++] = optarg;
		break;
	case 'T':
		options->bdevs.items[options->bdevs.count++] = optarg;
		break;
	case 'c':
		if (options->config)
			parser->rc = core_fail(-EINVAL, "-c is given twice; merge the files");
		options->config = optarg;
		break;
	case 'w':
		options->pattern = parse_pattern(parser);
		break;
	case 'M':
		parser->read_percent = (int)parse_count(parser, 0, 100);
		break;
	case 'q':
		options->shape.depth = parse_count(parser, 1, PERF_DEPTH_MAX);
		break;
	case 'o':
		options->shape.io_size = parse_io_size(parser);
		break;
	case 't':
		options->time_ns = parse_seconds(parser, 0.001);
		break;
	case OPT_WARMUP:
		options->warmup_ns = parse_seconds(parser, 0);
		break;
	case OPT_IOS:
		options->ios = parse_count(parser, 1, 1e15);
		break;
	case OPT_RATE:
		options->rate = parse_number(parser, count_units, 0.001, 1e10, false);
		break;
	case OPT_SEED:
		options->seed = parse_count(parser, 0, UINT32_MAX);
		break;
	case 'm':
		parser->rc = core_cpuset_parse(optarg, &options->cores);
		break;
	case OPT_QUEUES:
		options->shape.queues = parse_count(parser, 1, 256);
		break;
	case 'C':
		parser->all_cores = true;
		break;
	case OPT_BATCH:
		options->batch = parse_count(parser, 1, PERF_DEPTH_MAX);
		break;
	case OPT_INTERRUPTS:
		options->vhost.interrupts = true;
		break;
	case OPT_WAIT:
		options->vhost.wait = true;
		break;
	case 'k':
		options->timeout_ns = parse_seconds(parser, 0.001);
		break;
	case 'S':
		options->progress_ns = parse_seconds(parser, 0.01);
		break;
	case OPT_JSON:
		options->json = true;
		break;
	default:
		fputs(flag == 'h' ? usage : "ferrule-perf " FERRULE_VERSION "\n", stdout);
		exit(0);
	}
}

/* A server takes the first core by default, so the client keeps away from it. */
static void choose_last_core(cpu_set_t *cores)
{
	sched_getaffinity(0, sizeof(*cores), cores);
	for (int cpu = 0; CPU_COUNT(cores) > 1; cpu++)
		CPU_CLR(cpu, cores);
}

/* Checks the flags against each other, and fills in the defaults that depend on other flags. */
static int settle(const struct parser *parser)
{
	struct perf_options *options = parser->options;
	const struct perf_pattern *pattern = options->pattern;
	bool counted = options->ios != UINT64_MAX;

	if (!options->sockets.count && !options->disks.count && !options->namespaces.count &&
	    !options->config)
		return core_fail(-EINVAL,
				 "no target; give a socket, --disk, --nvme or -c (see --help)");
	if (parser->read_percent >= 0 && pattern->read_percent >= 0)
		return core_fail(-EINVAL, "-M does not apply to %s; add -w rw, randrw or verify",
				 pattern->name);
	if (parser->read_percent == 100 && pattern->verify)
		return core_fail(-EINVAL, "verify checks its own writes; give -M less than 100");
	if (parser->all_cores && options->shape.queues)
		return core_fail(-EINVAL, "-C and --queues both set the queues; give one of them");
	if (counted && options->warmup_ns)
		return core_fail(-EINVAL, "--ios measures every request; leave out --warmup");
	if (options->vhost.interrupts && !options->sockets.count)
		return core_fail(-EINVAL, "--interrupts applies to sockets alone; leave it out");
	if (pattern->discards &&
	    (options->disks.count || options->namespaces.count || options->config))
		return core_fail(-EINVAL, "discard applies to sockets alone; give only those");
	options->shape.discards = pattern->discards;
	if (pattern->read_percent >= 0)
		options->read_percent = pattern->read_percent;
	else if (parser->read_percent >= 0)
		options->read_percent = parser->read_percent;
	if (!options->shape.queues)
		options->shape.queues = parser->all_cores ? CPU_COUNT(&options->cores) : 1;
	if (!options->time_ns)
		options->time_ns = (counted ? (uint64_t)SECONDS_MAX : 5) * CORE_SEC;
	options->vhost.timeout_ns = options->timeout_ns;
	return 0;
}

int perf_options_parse(int argc, char **argv, struct perf_options *options)
{
	struct parser parser = { .options = options, .read_percent = -1 };
	int flag;

	*options = (struct perf_options){
		.disks.items = calloc(argc, sizeof(char *)),
		.bdevs.items = calloc(argc, sizeof(char *)),
		.namespaces.items = calloc(argc, sizeof(char *)),
		.shape = { .depth = 32, .io_size = 4 * CORE_KIB },
		.pattern = patterns,
		.read_percent = 50,
		.batch = 32,
		.timeout_ns = 30 * CORE_SEC,
		.ios = UINT64_MAX,
		.seed = 1,
	};
	if (!options->disks.items || !options->bdevs.items || !options->namespaces.items)
		return core_fail(-ENOMEM, "out of memory");
	choose_last_core(&options->cores);
	while ((flag = getopt_long(argc, argv, ":r:c:T:w:M:q:o:t:m:Ck:S:hv", flags, NULL)) != -1) {
		if (flag == '?' && optopt > 0 && optopt < OPT_DISK)
			return core_fail(-EINVAL, "-%c: %s; see --help", optopt,
					 strchr("DEFHJLNPUXZfjlsz", optopt) ? ONLY_SPDKS
									    : "unknown option");
		if (flag == '?' || flag == ':')
			return core_fail(-EINVAL, "%s: %s; see --help", argv[optind - 1],
					 flag == ':' ? "it needs a value" : "unknown option");
		for (const struct option *known = flags; known->name; known++)
			if (known->val == flag)
				parser.flag = known->name;
		parse_flag(&parser, flag);
		if (parser.rc < 0)
			return parser.rc;
	}
	options->sockets = (struct perf_list){ (const char **)argv + optind, argc - optind };
	return settle(&parser);
}

void perf_options_free(struct perf_options *options)
{
	free(options->disks.items);
	free(options->bdevs.items);
	free(options->namespaces.items);
}
