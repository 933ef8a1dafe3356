/* The ferrule program: its life from start to signal. */
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "app/control/await.h"
#include "app/server/server.h"
#include "vhost/vhost.h"

#define EXIT_USAGE 2

static struct server_options *const options = &server_options;
static sem_t stop_requested;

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
	sd_notify(0, "STOPPING=1");
	/* A second signal must not interrupt the drain. */
	signal(SIGINT, SIG_IGN);
	signal(SIGTERM, SIG_IGN);
}

/* As SPDK's, it is never removed. */
static int write_pid_file(const char *path)
{
	CORE_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);

	if (fd < 0 || dprintf(fd, "%d\n", getpid()) < 0)
		return core_fail(-errno, "pid file %s: %m; give -f a file that this user may write", path);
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

static int open_disks(void)
{
	int rc = 0;

	for (size_t i = 0; i < options->disk_count && rc == 0; i++)
		rc = server_disk_open(&options->disks[i]);
	return rc;
}

static int start_serving(void)
{
	CORE_AUTO_FREE char *moved_to = NULL;
	int rc = options->no_rpc ? 0 : listen_rpc(&moved_to);

	if (options->pid_file && rc == 0)
		rc = write_pid_file(options->pid_file);
	control_set_starting(true);
	/* The config comes between, so that it can stack layers on these bdevs. */
	if (rc == 0)
		rc = options->config ? control_config_load(options->config, open_disks)
				    : open_disks();
	for (size_t i = 0; i < options->disk_count && rc == 0; i++)
		rc = server_disk_serve(&options->disks[i]);
	control_set_starting(false);
	if (rc < 0)
		return rc;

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
		server_disks_print_qemu_args(options->disks, options->disk_count, stdout);
	if (!options->no_rpc && (rc = server_rpc_start()) < 0)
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
		if ((rc = report(start_serving())) == 0)
			wait_for_stop();
		vhost_announce_stop();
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
	int rc = report(server_flags_parse(argc, argv));

	if (rc != 0)
		return rc < 0 ? EXIT_USAGE : EXIT_SUCCESS;
	prepare_process();
	control_methods_add(server_vhost_methods);
	control_methods_add(server_disk_methods);
	return run() < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
