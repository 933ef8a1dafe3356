/* The ferrule program: its life from start to signal. */
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "app/control/await.h"
#include "app/control/config.h"
#include "app/control/saved.h"
#include "app/qemu.h"
#include "app/server/server.h"
#include "vhost/vhost.h"

#define EXIT_USAGE 2

static struct server_options *const options = &server_options;
static sem_t woken; /* by a signal, or by framework_start_init */
static atomic_bool stop_requested;

static void request_stop(int signal_number)
{
	stop_requested = true;
	sem_post(&woken);
}

static void prepare_process(void)
{
	/* Without SA_RESTART, so that a start which waits on a pipe can be interrupted. */
	struct sigaction stop = { .sa_handler = request_stop };
	struct rlimit files;

	sem_init(&woken, 0, 0);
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
	while (!stop_requested)
		sem_wait(&woken);
	sd_notify(0, "STOPPING=1");
	/* A second signal must not interrupt the drain. */
	signal(SIGINT, SIG_IGN);
	signal(SIGTERM, SIG_IGN);
}

/* As SPDK's, it is never removed. */
static int write_pid_file(const char *path)
{
	CORE_AUTO_CLOSE int fd =
		open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);

	if (fd < 0 || dprintf(fd, "%d\n", getpid()) < 0)
		return core_fail(-errno, "pid file %s: %m; give -f a file that this user may write",
				 path);
	return 0;
}

/* Sets *moved_to if the default path was taken, and the socket went beside the first disk's. */
static int listen_rpc(char **moved_to)
{
	const char *usual = getenv("FERRULE_RPC_SOCKET");
	bool may_move = !options->rpc_path && options->disk_count > 0;

	if (!options->rpc_path)
		options->rpc_path = usual && usual[0] ? usual : SERVER_RPC_PATH;

	int rc = server_rpc_listen(options->rpc_path);

	if (rc < 0 && may_move && (*moved_to = server_socket_path(options->disks[0].name, ".rpc")))
		return server_rpc_listen(*moved_to);
	return rc;
}

/* The flags make their disks again at each start, so the state file leaves those out. */
static int run_disk_flags(bool serve)
{
	int rc = 0;

	control_saved_set_from_flags(true);
	for (size_t i = 0; i < options->disk_count && rc == 0; i++)
		rc = serve ? server_disk_serve(&options->disks[i])
			   : server_disk_open(&options->disks[i]);
	control_saved_set_from_flags(false);
	return rc;
}

static void request_init(void)
{
	sem_post(&woken);
}

static int wait_for_init(void)
{
	control_init_hold(request_init);

	int rc = server_rpc_start();

	if (rc < 0)
		return rc;
	core_log(CORE_LOG_NOTICE, "waiting for a call of framework_start_init");
	/* Or systemd would never run what is to make that call. */
	sd_notify(0, "READY=1");
	while (sem_wait(&woken) < 0)
		continue;
	return stop_requested ? -ECANCELED : 0;
}

/* Runs between the options and the bdevs of a config, which can then stack layers on these. */
static int open_disks(void)
{
	int rc = options->wait_for_rpc ? wait_for_init() : 0;

	return rc ?: run_disk_flags(false);
}

static int restore(void)
{
	int rc;

	core_log(CORE_LOG_NOTICE, "restoring the state file %s%s%s", options->state_file,
		 options->config ? ", which replaces the config " : "", options->config ?: "");
	control_saved_pay(CONTROL_PHASE_OPTIONS, CONTROL_PHASE_OPTIONS);
	if ((rc = open_disks()) < 0)
		return rc;
	control_saved_pay(CONTROL_PHASE_BDEVS, CONTROL_PHASE_ADJUST);
	if ((rc = run_disk_flags(true)) < 0)
		return rc;
	control_saved_drop_strays();
	control_saved_pay(CONTROL_PHASE_CONTROLLERS, CONTROL_PHASE_LAST);
	return 0;
}

static int make_disks(void)
{
	int rc = options->state_file ? server_state_open(options->state_file) : 0;

	if (rc != 0)
		return rc < 0 ? rc : restore();
	if (options->ignore_errors)
		control_config_ignore_errors();
	rc = options->config ? control_config_load(options->config, open_disks) : open_disks();
	return rc ?: run_disk_flags(true);
}

static void print_qemu_args(const char *reconnect)
{
	server_disks_print_qemu_args(options->disks, options->disk_count, reconnect, stdout);
}

static int start_serving(void)
{
	CORE_AUTO_FREE char *moved_to = NULL;
	int rc;

	control_methods_expose(options->rpcs_allowed);
	control_set_starting(true);
	if ((!options->no_rpc && (rc = listen_rpc(&moved_to)) < 0) ||
	    (options->metrics && (rc = server_metrics_listen(options->metrics)) < 0) ||
	    (options->pid_file && (rc = write_pid_file(options->pid_file)) < 0) ||
	    (rc = make_disks()) < 0 || (options->state_file && (rc = server_state_start()) < 0) ||
	    (options->metrics && (rc = server_metrics_start()) < 0))
		return rc;
	control_set_starting(false);

	if (moved_to)
		core_log(CORE_LOG_NOTICE, "%s is taken, so this server's RPC socket is %s",
			 options->rpc_path, moved_to);
	core_log(CORE_LOG_NOTICE, "Ferrule v" FERRULE_VERSION " is ready, with RPC on %s%s",
		 options->no_rpc ? "no socket" : moved_to ?: options->rpc_path,
		 options->disk_count ? "; give QEMU these arguments, with the guest's memory size "
				      "for each 1G:"
				    : "");
	core_log_flush();
	if (options->disk_count)
		qemu_find_reconnect_option(print_qemu_args);
	if (!options->no_rpc && !options->wait_for_rpc && (rc = server_rpc_start()) < 0)
		return rc;
	sd_notify(0, "READY=1");
	return 0;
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

	if ((rc = server_socket_dir_set(options->socket_dir)) < 0 ||
	    (rc = server_flags_choose_cores(&cores)) < 0 || (rc = core_start(&cores)) < 0)
		return report(rc);
	if ((rc = report(vhost_start())) == 0) {
		rc = start_serving();
		control_init_end(rc == 0);
		if (rc == -ECANCELED && stop_requested)
			rc = 0;
		if (report(rc) == 0)
			wait_for_stop();
		vhost_announce_stop();
		server_metrics_stop();
		server_rpc_stop();
		server_state_stop();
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
	int rc = report(server_flags_parse(argc, argv));

	if (rc != 0)
		return rc < 0 ? EXIT_USAGE : EXIT_SUCCESS;
	prepare_process();
	control_methods_add(server_vhost_methods);
	control_methods_add(server_disk_methods);
	control_methods_add(server_state_methods);
	return run() < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
